#include "replay/replay.h"

#include <algorithm>
#include <sstream>

#include "meshgrad/meshgrad.h"
#include "replay/placing.h"
#include "replay/steps.h"
#include "replay/verdict.h"

namespace meshgrad::replay {
namespace {

using List = std::vector<DistTensor>;

bool any_is(const Combination& combination, bool (Placement::*kind)() const) {
  return std::ranges::any_of(combination, [&](const Placements& p) { return std::ranges::any_of(p, kind); });
}

bool has_dtype(const std::vector<Value>& values, bool (*holds)(DType)) {
  return std::ranges::any_of(values, holds, &Value::dtype);
}

// One run of a case: in one combination of placements, in one precision, and with Partial kept or not.
class Run {
 public:
  Run(const Case& test, const Mesh& mesh, const Combination& combination, DType precision, bool keep, Random& random,
      Verdict& verdict)
      : test_(test),
        mesh_(mesh),
        precision_(precision),
        has_partial_(any_is(combination, &Placement::is_partial)),
        replicated_(!has_partial_ && !any_is(combination, &Placement::is_shard)),
        keep_(keep),
        random_(random),
        verdict_(verdict) {
    std::ostringstream name;
    for (std::size_t i = 0; i < combination.size(); ++i) {
      const Value& input = test.inputs[i];
      name << input.name << ' ' << combination[i] << ", ";
      inputs_[input.name] = place(input, precision, mesh, combination[i], random);
    }
    name << precision << (keep ? ", Partial kept" : "");
    verdict.begin(name.str());
  }

  void check_values() {
    List leaves;
    for (const Value& expected : test_.grads) {
      leaves.push_back(tensor_named(inputs_, expected.name));
      leaves.back().set_requires_grad(true);
    }
    const CommStats before = comm_stats();
    const Tensors tensors = forward();
    for (const Value& expected : test_.outputs) check_output(tensor_named(tensors, expected.name), expected);
    if (!leaves.empty()) check_backward(tensors, leaves);
    if (replicated_ && (comm_stats() - before).collectives() != 0) verdict_.fail("replicated inputs were communicated");
  }

  void check_refusal() {
    try {
      // A GPU reports an error in the data at the next read.
      for (const auto& [name, tensor] : forward()) to_dense(to_local(tensor), tensor.dtype());
    } catch (const Error&) {
      return;
    }
    verdict_.fail("the steps threw no error");
  }

 private:
  Tensors forward() const {
    const KeepPartial keep(keep_);
    Tensors tensors = inputs_;
    run_steps(test_.steps, precision_, tensors);
    return tensors;
  }

  void check_output(const DistTensor& output, const Value& expected) {
    if (replicated_ && output.placements() != Placements(mesh_.num_axes())) {
      verdict_.fail("output " + expected.name + " of replicated inputs is not replicated");
    }
    if (!keep_ && !has_partial_ && any_is({output.placements()}, &Placement::is_partial)) {
      verdict_.fail("output " + expected.name + " was left Partial");
    }
    verdict_.compare("output", output, expected, precision_);
  }

  void check_gradient(const char* kind, const DistTensor& gradient, const Value& expected) {
    DistAttr attr = tensor_named(inputs_, expected.name).dist_attr();
    std::ranges::replace_if(attr.placements, &Placement::is_partial, Replicate());
    if (gradient.dist_attr() != attr) verdict_.fail(kind + (' ' + expected.name) + " is not laid out like its input");
    verdict_.compare(kind, gradient, expected, precision_);
  }

  void check_backward(const Tensors& tensors, const List& leaves) {
    List outputs;
    List seeds;
    for (const Value& seed : test_.seeds) {
      outputs.push_back(tensor_named(tensors, seed.name));
      const Placements placements =
          replicated_ ? Placements(mesh_.num_axes()) : random_placements(seed, mesh_, random_);
      seeds.push_back(place(seed, precision_, mesh_, placements, random_));
    }
    const bool twice = precision_ == DType::kFloat64 && !test_.second_grads.empty();
    backward_all(outputs, seeds, {.retain_graph = twice});
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const DistTensor gradient = grad(leaves[i]);
      check_gradient("gradient of", gradient.defined() ? gradient : zeros_like(leaves[i]), test_.grads[i]);
    }
    if (twice) check_second_order(gradients(outputs, leaves, seeds, {.create_graph = true}));
  }

  // The gradient of half the sum of squares is a backward pass in which each first gradient is its own seed.
  void check_second_order(const List& first) {
    List outputs;
    List seeds;
    for (std::size_t i = 0; i < first.size(); ++i) {
      check_gradient("recorded gradient of", first[i], test_.grads[i]);
      if (!first[i].requires_grad()) continue;
      outputs.push_back(first[i]);
      seeds.push_back(detach(first[i]));
    }
    List leaves;
    for (const Value& expected : test_.second_grads) leaves.push_back(tensor_named(inputs_, expected.name));
    const List second = gradients(outputs, leaves, seeds);
    for (std::size_t i = 0; i < second.size(); ++i)
      check_gradient("second gradient of", second[i], test_.second_grads[i]);
  }

  const Case& test_;
  Mesh mesh_;
  DType precision_;
  bool has_partial_;
  bool replicated_;
  bool keep_;
  Random& random_;
  Verdict& verdict_;
  Tensors inputs_;
};

void check_everywhere(const Case& test, const Mesh& mesh, Verdict& verdict) {
  std::seed_seq seed(test.name.begin(), test.name.end());
  Random random(seed);
  std::vector<Combination> combinations = combinations_for(test.inputs, mesh, random);
  // The refusal may be of an id, which only the ranks that hold it can see.
  if (test.error && has_dtype(test.inputs, [](DType dtype) { return !is_floating_point(dtype); })) {
    combinations.resize(1);
  }
  for (const Combination& combination : combinations) {
    for (const DType precision : {DType::kFloat64, DType::kFloat32}) {
      for (const bool keep : {false, true}) {
        Run run(test, mesh, combination, precision, keep, random, verdict);
        test.error ? run.check_refusal() : run.check_values();
      }
    }
  }
}

void check_layout(const Case& test, const Mesh& mesh, Verdict& verdict) {
  Tensors tensors;
  for (const Value& input : test.inputs)
    tensors[input.name] = zeros(input.shape, mesh, input.placements, {input.dtype});
  const KeepPartial keep;
  const CommStats before = comm_stats();
  run_steps(test.steps, DType::kFloat64, tensors);
  if ((comm_stats() - before).collectives() != 0) verdict.fail("a collective ran");
  for (const auto& [name, expected] : test.placements) {
    Placements got = tensor_named(tensors, name).placements();
    std::ranges::replace_if(got, &Placement::is_partial, Partial());
    if (got == expected) continue;
    std::ostringstream fault;
    fault << name << " is placed " << got << ", not " << expected;
    verdict.fail(fault.str());
  }
}

}  // namespace

std::string replay_case(const Case& test, const Mesh& mesh) {
  Verdict verdict(mesh);
  try {
    (test.mesh.empty() ? check_everywhere : check_layout)(test, mesh, verdict);
  } catch (const std::exception& error) {
    verdict.fail(error.what());
  }
  return verdict.conclude();
}

}  // namespace meshgrad::replay
