// A fused op of one's own, SwiGLU, with a fused backward and a registered sharding for each.
// Run on any number of ranks: mpirun -np 2 custom_op
#include <meshgrad/meshgrad.h>

#include <cmath>
#include <iostream>

namespace mg = meshgrad;

namespace {

// Both ops take tensors of one shape. Saying nothing of factors leaves the sharding to register_sharding.
mg::Rule same_shapes(mg::Specs in, int outputs) {
  for (int i = 0; i < in.size(); ++i) {
    if (in[i].shape() != in[0].shape() || in[i].dtype() != mg::DType::kFloat32 || in[i].device() != mg::Device::kCpu) {
      throw mg::Error("it needs float32 tensors of one shape, on the CPU");
    }
  }
  mg::Rule rule(in);
  for (int i = 0; i < outputs; ++i) rule.output(in[0].dtype(), in[0].shape());
  return rule;
}

// Inputs: the output's gradient, the gate and the value. Outputs: the gradients of the last two.
struct SwigluBackwardOp {
  static constexpr std::string_view kName = "swiglu_backward";

  static mg::Rule rule(mg::Specs in) { return same_shapes(in, 2); }
  void run(const mg::Launch& launch) const {
    const float* g = launch.in(0).data<float>();
    const float* gate = launch.in(1).data<float>();
    const float* value = launch.in(2).data<float>();
    for (std::int64_t i = 0; i < launch.in(0).numel(); ++i) {
      const float open = 1 / (1 + std::exp(-gate[i]));
      launch.out(0).data<float>()[i] = g[i] * value[i] * open * (1 + gate[i] * (1 - open));
      launch.out(1).data<float>()[i] = g[i] * gate[i] * open;
    }
  }
};

// silu(gate) * value, in one pass over memory.
struct SwigluOp {
  static constexpr std::string_view kName = "swiglu";
  static constexpr mg::OpTraits kTraits{.saved_outputs = 0};

  static mg::Rule rule(mg::Specs in) { return same_shapes(in, 1); }
  // The kernel sees this rank's shards, which may be empty.
  void run(const mg::Launch& launch) const {
    const float* gate = launch.in(0).data<float>();
    const float* value = launch.in(1).data<float>();
    float* out = launch.out(0).data<float>();
    for (std::int64_t i = 0; i < launch.out(0).numel(); ++i) out[i] = gate[i] / (1 + std::exp(-gate[i])) * value[i];
  }
  mg::Grads grad(const mg::GradContext& ctx) const {
    return mg::apply_all(SwigluBackwardOp{}, {ctx.grad(0), ctx.input(0), ctx.input(1)});
  }
  // The same in plain ops, from which second derivatives come.
  mg::TensorList composite(const mg::TensorList& in) const { return {mg::silu(in[0]) * in[1]}; }
};

mg::DistTensor swiglu(const mg::TensorList& in) { return mg::apply(SwigluOp{}, in[0], in[1]); }

// Along one mesh axis, any dim may be split, as long as all the tensors split the same one.
mg::ShardingFunction any_dim(int outputs) {
  return [outputs](mg::Specs in) {
    std::vector<mg::Sharding> shardings(in[0].ndim());
    for (int dim = 0; dim < in[0].ndim(); ++dim) {
      shardings[dim] = {mg::Placements(in.size(), mg::Shard(dim)), mg::Placements(outputs, mg::Shard(dim))};
    }
    return shardings;
  };
}

}  // namespace

int main(int argc, char** argv) {
  const mg::Runtime runtime(argc, argv);
  const mg::Mesh mesh({{"tp", runtime.size()}});
  const mg::TensorList inputs{mg::randn({3, 8}, mesh, {mg::Shard(1)}), mg::randn({3, 8}, mesh, {mg::Shard(1)})};
  const auto show = [&](const char* title) {
    const mg::CommStats before = mg::comm_stats();
    const mg::DistTensor y = swiglu(inputs);
    const std::int64_t collectives = (mg::comm_stats() - before).collectives();
    if (runtime.rank() == 0) std::cout << title << y << ", after " << collectives << " collectives\n";
  };

  show("Without a sharding: ");
  mg::register_sharding("swiglu", any_dim(1));
  mg::register_sharding("swiglu_backward", any_dim(2));
  show("With one:           ");

  mg::check_op(swiglu, inputs);
  if (runtime.rank() == 0) std::cout << "Values and gradients are right under every placement.\n";
}
