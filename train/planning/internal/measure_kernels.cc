// Each probe is a few real ops. It is timed, and is also played in a dry run, which counts its work just as a forecast
// will. The rates are then those that best explain the times.
#include <array>
#include <cmath>
#include <numeric>

#include "meshgrad/autograd/backward.h"
#include "meshgrad/autograd/scopes.h"
#include "meshgrad/eager/ops/activation.h"
#include "meshgrad/eager/ops/arithmetic.h"
#include "meshgrad/eager/ops/attention.h"
#include "meshgrad/eager/ops/indexing.h"
#include "meshgrad/eager/ops/logic.h"
#include "meshgrad/eager/ops/matmul.h"
#include "meshgrad/eager/ops/norm.h"
#include "meshgrad/eager/ops/reduction.h"
#include "meshgrad/eager/ops/softmax.h"
#include "meshgrad/eager/random.h"
#include "meshgrad/kernels/internal/logit_chunk.h"
#include "meshgrad/kernels/internal/optimizer.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/train/planning/internal/fit.h"
#include "meshgrad/train/planning/internal/measure.h"
#include "meshgrad/train/planning/internal/rates.h"
#include "meshgrad/train/planning/internal/recording.h"
#include "meshgrad/train/planning/internal/stopwatch.h"

namespace meshgrad::internal {
namespace {

using planning::Step;
using Build = std::function<Step()>;
using Tensors = std::vector<DistTensor>;
using Function = DistTensor (*)(const Tensors&);

// Kernels that share one rate, and the probes that give it.
struct Family {
  std::vector<std::string> kernels;
  DType dtype;
  std::vector<Build> probes = {};
  std::vector<double> seconds = {};  // by probe
};

DistTensor noise(const Shape& shape, DType dtype) { return randn(shape, Mesh::local(), {}, {dtype}); }

Tensors noise_for(const std::vector<Shape>& shapes, DType dtype) {
  Tensors tensors;
  for (const Shape& shape : shapes) tensors.push_back(noise(shape, dtype));
  return tensors;
}

Build forward(const std::vector<Shape>& shapes, DType dtype, Function function) {
  return [=]() -> Step { return [function, in = noise_for(shapes, dtype)] { function(in); }; };
}

Build forward_and_backward(const std::vector<Shape>& shapes, DType dtype, Function function) {
  return [=]() -> Step {
    const Tensors in = noise_for(shapes, dtype);
    const DistTensor seed = noise(function(in).shape(), dtype);
    for (const DistTensor& input : in) input.set_requires_grad(true);
    return [=] { gradients({function(in)}, in, {seed}); };
  };
}

Build chain_of_tiny_ops() {
  return forward_and_backward({{4, 4}, {4, 4}}, DType::kFloat32, [](const Tensors& in) {
    const DistTensor x = activate(linear(rms_norm(in[0], {}), in[1]), Activation::kRelu);
    return softmax(x * in[1], 1) + in[0];
  });
}

Build loss_of_logits(std::int64_t side, DType dtype) {
  return [=]() -> Step {
    const std::int64_t rows = side / 4;
    const std::int64_t classes = 4 * side;
    const kernels::LogitChunk chunk{.values = noise({rows, classes}, dtype).local(),
                                    .held = classes,
                                    .targets = randint(0, classes, {rows}, Mesh::local()).local(),
                                    .classes = {0, classes}};
    const kernels::ChunkLoss loss{.losses = noise({rows}, DType::kFloat32).local(), .differentiates = true};
    return [=] { kernels::chunk_cross_entropy(chunk, loss); };
  };
}

DenseTensor weights(std::int64_t side) { return rand({4 * side * side}, Mesh::local()).local(); }
DenseTensor one_double() { return zeros({1}, Mesh::local(), {}, {DType::kFloat64}).local(); }

std::vector<Family> families_for_weights(std::int64_t side) {
  const Build update = [=]() -> Step {
    const kernels::UpdateSlot slot{weights(side), weights(side), {}, weights(side), weights(side), one_double(), 1e-6};
    return [=] { kernels::adamw({.slots = {&slot, 1}, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8}); };
  };
  const Build norm = [=]() -> Step {
    return [grad = weights(side), sum = one_double()] { kernels::sum_squares({&grad, 1}, sum); };
  };
  const Build copy = [=]() -> Step { return [from = weights(side), to = weights(side)] { to.copy_from(from); }; };
  return {{{"adamw", "sgd", "lamb_moments", "lamb_apply"}, DType::kFloat32, {update}},
          {{"sum_squares"}, DType::kFloat32, {norm}},
          {{"copy", "copy_strided", "fill", "accumulate", "scale_all"}, DType::kFloat32, {copy}}};
}

// It stands for the kernels that have no probe of their own.
DistTensor mixed_ops(const Tensors& in) {
  return where(in[0] > in[2], index_select(in[1], 0, arange(in[1].size(0), Mesh::local())), in[0] * 2);
}

// "other" comes first, since the rest may call such kernels too.
std::vector<Family> families_for_activations(std::int64_t side, DType dtype) {
  const Shape x{side, side};
  const Shape heads{1, side, side / 32, 32};
  const auto family = [&](std::vector<std::string> kernels, const Build& probe) {
    return Family{std::move(kernels), dtype, {probe}};
  };
  const Function gelu = [](const Tensors& in) { return activate(in[0], Activation::kGeluTanh); };
  return {family({kOtherKernels}, forward({x, x, {side, 1}}, dtype, mixed_ops)),
          family({"binary"}, forward({x, x}, dtype, [](const Tensors& in) { return in[0] + in[1]; })),
          family({"top_indices", "best_index"},
                 forward({{4 * side, 16}}, dtype, [](const Tensors& in) { return topk(in[0], 2, 1).values; })),
          family({"unary"}, forward({x}, dtype, gelu)),
          family({"unary_grad"}, forward_and_backward({x}, dtype, gelu)),
          family({"reduce"}, forward({x}, dtype, [](const Tensors& in) { return sum(in[0], 0); })),
          family({"layer_norm", "add_layer_norm", "layer_norm_grad"},
                 forward_and_backward({{2 * side, side / 2}, {side / 2}, {side / 2}}, dtype,
                                      [](const Tensors& in) { return layer_norm(in[0], in[1], in[2]); })),
          family({"softmax", "softmax_grad", "cross_entropy_stats", "cross_entropy_stats_grad"},
                 forward_and_backward({x}, dtype, [](const Tensors& in) { return softmax(in[0], 1); })),
          family({"swiglu", "swiglu_grad"},
                 forward_and_backward({x, x}, dtype, [](const Tensors& in) { return swiglu(in[0], in[1]); })),
          family({"rope"}, forward({heads}, dtype, [](const Tensors& in) { return rope(in[0]); })),
          family({"dropout", "random_uniform", "random_normal"},
                 forward({x}, dtype, [](const Tensors& in) { return dropout(in[0], 0.1); })),
          family({"chunk_cross_entropy", "chunk_softmax_stats"}, loss_of_logits(side, dtype))};
}

// The shapes differ in their shares of operations, bytes and results, so that the three rates can be told apart.
std::vector<Family> families_for_arithmetic(std::int64_t s, DType dtype) {
  Family products{{"matmul"}, dtype};
  for (const Shape& size : {Shape{s, s, s},
                            {s / 2, s / 2, 2 * s},
                            {s / 4, 2 * s, s / 2},
                            {s / 8, s, 2 * s},
                            {2 * s, s / 4, s / 2},
                            {s, s / 8, s},
                            {s / 2, s / 4, s / 4},
                            {s / 16, s / 2, s},
                            {s / 2, s / 4, 8 * s}}) {
    products.probes.push_back(forward_and_backward({{size[0], size[1]}, {size[2], size[1]}}, dtype,
                                                   [](const Tensors& in) { return linear(in[0], in[1]); }));
  }
  Family attentions{{"attention"}, dtype};
  const std::int64_t rows = std::max<std::int64_t>(1, s / 512);
  for (const Shape& q : {Shape{rows, s, 2, 64},
                         {rows, 2 * s, 1, 32},
                         {rows, s / 2, 2, 128},
                         {4 * rows, s / 4, 4, 64},
                         {8 * rows, s / 8, 4, 32}}) {
    attentions.probes.push_back(forward_and_backward(
        {q, q, q}, dtype, [](const Tensors& in) { return attention(in[0], in[1], in[2], {.causal = true}); }));
  }
  return {products, attentions};
}

std::vector<KernelWork> work_of(const Build& probe) {
  struct Counter final : DryObserver {
    void on_kernel(const KernelWork& call) override { work.push_back(call); }
    std::vector<KernelWork> work;
  } counter;
  const ObservedDryRun dry_run(1, 0, counter);
  const Step step = probe();
  counter.work.clear();
  step();
  return std::move(counter.work);
}

// The probes take turns, so each finds the caches full of other things, as a kernel does in a real step. A slow moment
// of the machine would distort their proportions, so those come from each one's fastest time. But a step has its share
// of slow moments, so all are then scaled to add up to the median round.
void time_all(std::vector<Family>& families, const planning::MeasureOptions& options) {
  std::vector<Step> probes;
  for (const Family& family : families) {
    for (const Build& build : family.probes) probes.emplace_back(build())();
  }
  std::vector<double> fastest(probes.size(), INFINITY);
  std::vector<double> rounds(options.rounds);
  for (double& round : rounds) {
    for (std::size_t probe = 0; probe < probes.size(); ++probe) {
      const double seconds = slowest_seconds(options.device, probes[probe]);
      fastest[probe] = std::min(fastest[probe], seconds);
      round += seconds;
    }
  }
  const double scale = median_of(rounds) / std::reduce(fastest.begin(), fastest.end());
  MESHGRAD_VLOG(1, "measure_machine: the median round of probes takes ", scale, " of their fastest times");
  auto next = fastest.begin();
  for (Family& family : families) {
    while (family.seconds.size() < family.probes.size()) family.seconds.push_back(scale * *next++);
  }
}

void fit(const Family& family, planning::Machine& machine) {
  std::vector<TimedWork> timings;
  for (std::size_t probe = 0; probe < family.probes.size(); ++probe) {
    const double seconds = family.seconds[probe];
    TimedWork timing{.seconds = seconds};
    for (const KernelWork& call : work_of(family.probes[probe])) {
      if (family.kernels[0] == kOtherKernels || std::ranges::count(family.kernels, call.kernel) > 0) {
        timing.work = {timing.work[0] + call.flops, timing.work[1] + call.bytes, timing.work[2] + call.values};
        timing.seconds -= seconds_of(machine, {}, {});
      } else {
        timing.seconds -= seconds_of(machine, rate_of(machine, call.kernel, call.dtype), call);
      }
    }
    timing.seconds = std::max(timing.seconds, seconds / 4);  // noise may have taken more than there was
    timings.push_back(timing);
  }
  const std::array<double, 3> rates = fit_rates(timings);
  for (const std::string& kernel : family.kernels)
    machine.kernels[kernel][family.dtype] = {rates[0], rates[1], rates[2]};
}

double seconds_of_a_call(const planning::MeasureOptions& options) {
  std::vector<Family> chain{{{}, DType::kFloat32, {chain_of_tiny_ops()}}};
  // Between two calls in a real step, a kernel has filled the caches with other things.
  std::ranges::move(families_for_weights(side_for_timing(options.device, DType::kFloat32) / 2),
                    std::back_inserter(chain));
  time_all(chain, options);
  return chain[0].seconds[0] / static_cast<double>(work_of(chain[0].probes[0]).size());
}

}  // namespace

std::int64_t side_for_timing(Device device, DType dtype) {
  constexpr double kLongEnough = 1.2e-3;
  const std::int64_t largest = device == Device::kCpu ? 1024 : 8192;
  std::int64_t side = 64;
  for (; side < largest; side *= 2) {
    const Step product = forward({{side, side}}, dtype, [](const Tensors& in) { return linear(in[0], in[0]); })();
    double least = INFINITY;
    for (int i = 0; i < 3; ++i) least = std::min(least, slowest_seconds(device, product));
    if (least > kLongEnough) break;
  }
  return side;
}

void measure_kernels(const planning::MeasureOptions& options, planning::Machine& machine) {
  machine.call_seconds = seconds_of_a_call(options);
  std::vector<DType> dtypes{DType::kFloat32};
  for (const DType dtype : options.dtypes) {
    if (std::ranges::count(dtypes, dtype) == 0) dtypes.push_back(dtype);
  }
  for (const DType dtype : dtypes) {
    const std::int64_t side = side_for_timing(options.device, dtype);
    std::vector<Family> families = families_for_activations(side, dtype);
    if (dtype == DType::kFloat32) std::ranges::move(families_for_weights(side), std::back_inserter(families));
    std::ranges::move(families_for_arithmetic(side, dtype), std::back_inserter(families));
    time_all(families, options);
    for (const Family& family : families) fit(family, machine);
  }
}

}  // namespace meshgrad::internal
