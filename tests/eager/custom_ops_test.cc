// Ops that are defined outside the library, registered shardings, and check_op.
#include <absl/log/globals.h>

#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

// Subtracts each row's first element from the row. It declares no rule.
struct RebaseOp {
  static constexpr std::string_view kName = "rebase";
  double slope = 1;  // anything else is a wrong gradient

  void run(const Launch& launch) const {
    const double* x = launch.in(0).data<double>();
    const std::int64_t width = launch.in(0).shape()[1];
    for (std::int64_t i = 0; i < launch.in(0).numel(); ++i) launch.out(0).data<double>()[i] = x[i] - x[i - i % width];
  }
  Grads grad(const GradContext& ctx) const {
    const DistTensor& g = ctx.grad(0);
    return {slice_scatter(g, slice(g, 1, 0, 1) - sum(g, 1, true), 1, 0, 1) * slope};
  }
};

DistTensor rebase(const TensorList& in) { return apply(RebaseOp{}, in[0]); }

// Each row's sum of squares, and the row scaled by w. Its gradient comes from its composite.
struct SquaresOp {
  static constexpr std::string_view kName = "squares";

  static Rule rule(Specs in) { return Rule::einsum("ik,k->i,ik", in).reduces(0, 'k'); }
  void run(const Launch& launch) const {
    const double* x = launch.in(0).data<double>();
    const std::int64_t width = launch.in(1).numel();
    for (std::int64_t row = 0; row < launch.out(0).numel(); ++row) {
      double total = 0;
      for (std::int64_t i = row * width; i < (row + 1) * width; ++i) {
        total += x[i] * x[i];
        launch.out(1).data<double>()[i] = x[i] * launch.in(1).data<double>()[i % width];
      }
      launch.out(0).data<double>()[row] = total;
    }
  }
  TensorList composite(const TensorList& in) const { return {sum(in[0] * in[0], 1), in[0] * in[1]}; }
};

struct NoGradientOp {
  static constexpr std::string_view kName = "no_gradient";

  void run(const Launch& launch) const { launch.out(0).copy_from(launch.in(0)); }
};

// Registers shardings until the end of the scope.
class Registered {
 public:
  Registered(std::string op, const std::vector<Sharding>& shardings) : op_(std::move(op)) {
    register_sharding(op_, [shardings](Specs) { return shardings; });
  }
  Registered(const Registered&) = delete;
  Registered& operator=(const Registered&) = delete;
  ~Registered() { register_sharding(op_, nullptr); }

 private:
  std::string op_;
};

TEST(CustomOp, WithoutARuleRunsReplicatedAndSaysSo) {
  absl::SetGlobalVLogLevel(1);
  testing::internal::CaptureStderr();
  const DistTensor y = rebase({tensor({1, 2, 4, 8}, {1, 4}, line(), {Shard(1)})});
  absl::SetGlobalVLogLevel(0);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("rebase has no sharding rule"), std::string::npos);
  EXPECT_EQ(y.placements(), Placements{Replicate()});
  EXPECT_EQ(values(y), (Numbers{0, 1, 3, 7}));
  check_op(rebase, {noise({3, 5}, grid())});
}

TEST(CustomOp, WithARuleTwoOutputsAndAComposite) {
  const DistTensor x = noise({3, 5}, grid(), {Shard(0), Shard(1)});
  const DistTensor w = noise({5}, grid());
  const TensorList y = apply_all(SquaresOp{}, {x, w});
  EXPECT_EQ(y[0].placements(), (Placements{Shard(0), Replicate()}));
  EXPECT_EQ(y[1].placements(), x.placements());
  check_op([](const TensorList& in) { return apply_all(SquaresOp{}, in); }, {x, w}, {.max_layouts = 50});
  EXPECT_ERROR(apply(SquaresOp{}, x, w), "apply_all");
  EXPECT_ERROR(apply_all(SquaresOp{}, {x, noise({4}, grid())}), "squares: dim 0 of input 1 must be 5");
  EXPECT_ERROR(apply_all(SquaresOp{}, {x, noise({5}, line())}), "move one with reshard");
}

TEST(CustomOp, WithoutAGradientSaysSoInBackward) {
  const auto op = [](const TensorList& in) { return apply(NoGradientOp{}, in[0]); };
  EXPECT_ERROR(backward(sum(op({leaf(noise({2}, line()))}))), "no_gradient has no gradient");
  check_op(op, {noise({2}, line())}, {.gradients = false});
}

TEST(RegisterSharding, GivesAnOpItsRuleOnEveryAxis) {
  const DistTensor x = noise({5, 3}, grid(), {Shard(0), Shard(0)});
  const DistTensor before = rebase({x});
  {
    const Registered rule("rebase", {{{Shard(0)}, {Shard(0)}}, {{Partial()}, {Partial()}}});
    EXPECT_EQ(communication_of([&] { EXPECT_EQ(rebase({x}).placements(), x.placements()); }).collectives(), 0);
    check_op(rebase, {x});
  }
  EXPECT_EQ(rebase({x}).placements(), before.placements());
  const Registered misshapen("rebase", {{{Shard(0), Shard(0)}, {Shard(0)}}});
  EXPECT_ERROR(rebase({x}), "must place 1 inputs");
}

TEST(RegisterSharding, OverridesABuiltInOpOrOnlyItsFusedBackward) {
  const DistTensor x = leaf(noise({12, 12}, line(), {Shard(0)}));
  const auto run = [&] { return gradients({gelu(x)}, {x}, {ones_like(x)})[0]; };
  const DistTensor expected = run();
  {
    const Registered rule("gelu", {{{Shard(-1)}, {Shard(-1)}}});
    EXPECT_EQ(gelu(x).placements(), Placements{Replicate()});
    EXPECT_EQ(gelu(reshard(x, {Shard(1)})).placements(), Placements{Shard(1)});
    EXPECT_TRUE(close(run(), expected));
  }
  const Registered rule("gelu_backward", {});
  EXPECT_EQ(gelu(x).placements(), x.placements());
  EXPECT_EQ(communication_of(run).all_gathers, world_size() > 1 ? 2 : 0);
  EXPECT_TRUE(close(run(), expected));
}

TEST(CheckOp, NamesThePlacementThatBreaksAWrongRule) {
  if (world_size() == 1) GTEST_SKIP() << "on one rank every rule is right";
  const DistTensor x = noise({3, 5}, line());
  {
    const Registered rule("rebase", {{{Shard(0)}, {Shard(0)}}, {{Shard(1)}, {Shard(1)}}});
    EXPECT_ERROR(check_op(rebase, {x}), "with input 0 {x:S1}, output 0");
    EXPECT_ERROR(check_op(rebase, {noise({3, 5}, ranks_from(1, 2))}), "with input 0 {x:S1");
  }
  {
    const Registered rule("relu", {{{Partial()}, {Partial()}}});
    EXPECT_ERROR(check_op([](const TensorList& in) { return relu(in[0]); }, {x}), "{x:P}, under KeepPartial, output 0");
  }
  // The scale's gradient is a pending sum, not a replica.
  const Registered rule("rms_norm_backward", {{{Shard(0), Shard(0), Shard(0), Replicate()}, {Shard(0), Replicate()}}});
  EXPECT_ERROR(check_op([](const TensorList& in) { return rms_norm(in[0], in[1]); }, {x, noise({5}, line())}),
               "with input 0 {x:S0}, input 1 {x:R}, the gradient of input 1");
}

TEST(CheckOp, FindsAWrongGradientAndLeavesTheRandomStateAlone) {
  const DistTensor x = noise({3, 5}, line());
  const RandomState state = random_state();
  EXPECT_ERROR(check_op([](const TensorList& in) { return apply(RebaseOp{1.001}, in[0]); }, {x}), "finite differences");
  for (const DType dtype : {DType::kFloat64, DType::kFloat32, DType::kBFloat16}) {
    check_op([](const TensorList& in) { return dropout(tanh(in[0]), 0.5); }, {cast(x, dtype)});
  }
  EXPECT_EQ(random_state(), state);
}

}  // namespace
}  // namespace meshgrad::test
