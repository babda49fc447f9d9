#include "meshgrad/eager/check_op.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <random>

#include "meshgrad/autograd/backward.h"
#include "meshgrad/autograd/scopes.h"
#include "meshgrad/dist_tensor/internal/specs.h"
#include "meshgrad/eager/internal/trial_layouts.h"
#include "meshgrad/eager/layout.h"
#include "meshgrad/eager/ops/unary.h"
#include "meshgrad/eager/random.h"
#include "meshgrad/eager/values.h"
#include "meshgrad/runtime/internal/communicator.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad {
namespace {

using internal::fail;
using internal::text;
using Op = std::function<TensorList(const TensorList&)>;

// This rank's shard, which is nothing outside the mesh.
std::vector<double> local_values(const DistTensor& x) { return to_vector<double>(to_local(detach(x))); }

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

// How far this rank's shard of `got` is from its part of the replicated `expected`, over 1 + the largest magnitude.
double relative_error(const DistTensor& got, const DistTensor& expected) {
  const Placements placements = internal::without_partial(got.spec())->placements();
  const std::vector<double> mine = local_values(reshard(detach(got), placements));
  const std::vector<double> wanted = local_values(reshard(detach(expected), placements));
  double error = 0;
  for (std::size_t i = 0; i < mine.size(); ++i) {
    if (mine[i] == wanted[i] || (std::isnan(mine[i]) && std::isnan(wanted[i]))) continue;
    const double distance = std::abs(mine[i] - wanted[i]);
    error = std::max(error, std::isnan(distance) ? INFINITY : distance);
  }
  return error / (1 + largest_finite(local_values(expected)));
}

// Replaces each error with its largest on any rank, so that all ranks reach one verdict.
void share_worst(std::vector<double>& errors, const Mesh& mesh) {
  if (mesh == Mesh::local() || errors.empty()) return;
  const DenseTensor view = internal::borrow(errors.data(), std::ssize(errors), {std::ssize(errors)}, DType::kFloat64);
  internal::Communicator::world().all_reduce(view, view, ReduceOp::kMax);
}

class Checker {
 public:
  Checker(const Op& op, const TensorList& inputs, const CheckOpOptions& options)
      : op_(op), options_(options), mesh_(inputs[0].mesh()) {
    for (const DistTensor& input : inputs) {
      if (input.mesh() != mesh_)
        fail("check_op: the inputs must share a mesh, but there are ", inputs[0], " and ", input);
      inputs_.push_back(reshard(detach(input), {}));
    }
  }

  void run() {
    expected_ = results(internal::TrialLayout(inputs_.size()));
    for (const TensorList* tensors : {&inputs_, &expected_}) {
      for (const DistTensor& tensor : *tensors) {
        if (is_floating_point(tensor.dtype())) float_bytes_ = std::min(float_bytes_, element_size(tensor.dtype()));
      }
    }
    if (float_bytes_ > 2) {
      for (std::size_t i = 0; i < differentiated_.size(); ++i)
        check_slopes(differentiated_[i], expected_[outputs_ + i]);
    }
    for (const internal::TrialLayout& layout : internal::trial_layouts(inputs_, options_.max_layouts)) {
      for (const bool keep : {false, true}) check_layout(layout, keep);
    }
  }

 private:
  TensorList call(const TensorList& inputs) const {
    set_random_state(random_);
    TensorList outputs = op_(inputs);
    set_random_state(random_);
    return outputs;
  }

  // The weights of an output's elements in the sum that is differentiated.
  static std::vector<double> weights_for(const DistTensor& output, std::size_t index) {
    std::mt19937_64 random(index);
    std::vector<double> weights(output.numel());
    for (double& weight : weights) weight = (static_cast<double>(random() % 128) - 63.5) / 64;
    return weights;
  }

  // The outputs, then the gradients.
  TensorList results(const internal::TrialLayout& layout) {
    TensorList inputs;
    std::vector<DistTensor> leaves;
    differentiated_.clear();
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      inputs.push_back(internal::trial_tensor(inputs_[i], layout[i]));
      if (!options_.gradients || !is_floating_point(inputs[i].dtype())) continue;
      inputs[i].set_requires_grad(true);
      leaves.push_back(inputs[i]);
      differentiated_.push_back(i);
    }
    TensorList all = call(inputs);
    outputs_ = all.size();
    std::vector<DistTensor> outputs;
    std::vector<DistTensor> seeds;
    for (std::size_t i = 0; i < outputs_; ++i) {
      const DistTensor& output = all[i];
      if (!output.requires_grad()) continue;
      const Placements placements = internal::without_partial(output.spec())->placements();
      outputs.push_back(output);
      seeds.push_back(cast(from_vector(weights_for(output, i), output.shape(), mesh_, placements, output.device()),
                           output.dtype()));
    }
    if (outputs.empty()) differentiated_.clear();
    if (outputs.empty()) return all;
    for (DistTensor& gradient : gradients(outputs, leaves, seeds)) all.push_back(std::move(gradient));
    return all;
  }

  // How much the weighted sum of the outputs grows from one set of inputs to another.
  double rise(const TensorList& from, const TensorList& to) const {
    const NoGrad no_grad;
    const TensorList low = call(from);
    const TensorList high = call(to);
    double total = 0;
    for (std::size_t i = 0; i < outputs_; ++i) {
      if (!expected_[i].requires_grad()) continue;
      const std::vector<double> weights = weights_for(low[i], i);
      const std::vector<double> before = to_vector<double>(low[i]);
      const std::vector<double> after = to_vector<double>(high[i]);
      for (std::size_t j = 0; j < weights.size(); ++j) {
        if (after[j] != before[j]) total += weights[j] * (after[j] - before[j]);  // an infinity may stay one
      }
    }
    return total;
  }

  void check_slopes(std::size_t input, const DistTensor& gradient) const {
    constexpr std::size_t kMostElements = 64;
    const DistTensor& x = inputs_[input];
    const std::vector<double> values = to_vector<double>(x);
    const std::vector<double> slopes = to_vector<double>(gradient);
    const double limit = (float_bytes_ == 8 ? 1e-5 : 2e-2) * (1 + largest_finite(slopes));
    const auto moved = [&](std::size_t element, double step) {
      std::vector<double> changed = values;
      changed[element] += step;
      TensorList inputs = inputs_;
      inputs[input] = cast(from_vector(changed, x.shape(), mesh_, {}, x.device()), x.dtype());
      return inputs;
    };
    std::mt19937_64 random;
    for (std::size_t i = 0; i < std::min(values.size(), kMostElements); ++i) {
      const std::size_t element = values.size() <= kMostElements ? i : random() % values.size();
      if (!std::isfinite(values[element])) continue;
      const double step = (float_bytes_ == 8 ? 1e-6 : 2e-3) * std::max(1.0, std::abs(values[element]));
      const double measured = rise(moved(element, -step), moved(element, step)) / (2 * step);
      if (std::abs(measured - slopes[element]) <= limit) continue;
      fail("check_op: with replicated inputs, element ", element, " of the gradient of input ", input, " is ",
           slopes[element], ", but finite differences give ", measured);
    }
  }

  std::string describe(const internal::TrialLayout& layout, bool keep) const {
    std::string result = "check_op: with ";
    for (std::size_t i = 0; i < layout.size(); ++i) result += text("input ", i, ' ', DistAttr{mesh_, layout[i]}, ", ");
    return keep ? result + "under KeepPartial, " : result;
  }

  void check_layout(const internal::TrialLayout& layout, bool keep) {
    TensorList got;
    try {
      const KeepPartial scope(keep);
      got = results(layout);
    } catch (const Error& error) {
      fail(describe(layout, keep), "the op failed: ", error.what());
    }
    if (got.size() != expected_.size()) fail(describe(layout, keep), "the op has other outputs than when replicated");
    std::vector<double> errors;
    for (std::size_t i = 0; i < got.size(); ++i) {
      const bool alike = got[i].shape() == expected_[i].shape() && got[i].dtype() == expected_[i].dtype();
      errors.push_back(alike ? relative_error(got[i], expected_[i]) : INFINITY);
    }
    share_worst(errors, mesh_);
    const double tolerance = options_.tolerance.value_or(float_bytes_ == 8 ? 1e-9 : (float_bytes_ == 4 ? 1e-4 : 5e-2));
    for (std::size_t i = 0; i < got.size(); ++i) {
      if (errors[i] <= (is_floating_point(got[i].dtype()) ? tolerance : 0)) continue;
      fail(describe(layout, keep),
           i < outputs_ ? text("output ", i) : text("the gradient of input ", differentiated_[i - outputs_]), ", ",
           got[i], ", differs from the unsharded result by ", std::setprecision(3), errors[i],
           " of its scale: the rule or a registered sharding allows a split that the kernel does not");
    }
  }

  const Op& op_;
  const CheckOpOptions& options_;
  Mesh mesh_;
  RandomState random_ = random_state();
  TensorList inputs_;  // replicated
  TensorList expected_;
  std::size_t outputs_ = 0;
  std::vector<std::size_t> differentiated_;  // the input that each gradient belongs to
  std::int64_t float_bytes_ = 8;             // of the narrowest float
};

}  // namespace

void check_op(const Op& op, const TensorList& inputs, const CheckOpOptions& options) {
  if (inputs.empty() || options.max_layouts < 1) fail("check_op: it needs at least one input and one layout");
  const NoGrad recording(false);
  const KeepPartial reducing(false);
  const StrictLayouts lenient(false);
  Checker(op, inputs, options).run();
}

void check_op(const std::function<DistTensor(const TensorList&)>& op, const TensorList& inputs,
              const CheckOpOptions& options) {
  check_op(Op([&](const TensorList& in) { return TensorList{op(in)}; }), inputs, options);
}

}  // namespace meshgrad
