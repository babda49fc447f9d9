// Autograd as PyTorch's users expect it.
#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

DistTensor one_two_three() { return leaf(tensor({1, 2, 3}, {3}, line(), {Shard(0)})); }

void update_in_place(const DistTensor& x) { ++storage_of(x.local()).version; }

TEST(Backward, AccumulatesInLeavesUntilCleared) {
  const DistTensor x = one_two_three();
  EXPECT_FALSE(grad(x).defined());
  backward(sum(x * x));
  const DistTensor first = grad(x);
  backward(sum(x));
  EXPECT_EQ(values(grad(x)), (Numbers{3, 5, 7}));
  EXPECT_EQ(values(first), (Numbers{2, 4, 6}));
  EXPECT_EQ(grad(x).dist_attr(), x.dist_attr());
  set_grad(x, tensor({5, 5, 5}, {3}, line()));
  backward(sum(x));
  EXPECT_EQ(values(grad(x)), (Numbers{6, 6, 6}));
  set_grad(x, {});
  EXPECT_FALSE(grad(x).defined());
}

TEST(Backward, TakesASeedInAnyLayoutAndLeavesItAlone) {
  for (const Placement placement : Placements{Replicate(), Shard(0), Partial()}) {
    const DistTensor x = one_two_three();
    const DistTensor seed = tensor({1, 10, 100}, {3}, line(), {placement});
    backward(x + x * x, seed);
    backward(x, seed);
    EXPECT_EQ(values(grad(x)), (Numbers{4, 60, 800}));
    EXPECT_EQ(values(seed), (Numbers{1, 10, 100}));
  }
}

TEST(Backward, GivesEachLeafItsOwnMemory) {
  const DistTensor a = leaf(ones({4}, line()));
  const DistTensor b = leaf(ones({4}, line()));
  backward(sum(a + b));
  EXPECT_NE(grad(a).local().raw_data(), grad(b).local().raw_data());
}

TEST(Backward, RefusesMisuse) {
  const DistTensor x = one_two_three();
  EXPECT_ERROR(backward(x * 2), "needs a seed");
  EXPECT_ERROR(backward(x * 2, ones({3}, line())), "only in placements");
  EXPECT_ERROR(backward(sum(detach(x))), "does not require a gradient");
  EXPECT_ERROR(grad(x * 2), "only leaves");
  EXPECT_ERROR((x * 2).set_requires_grad(false), "use detach");
  EXPECT_ERROR(arange(3, line()).set_requires_grad(true), "only floats");
  EXPECT_ERROR(grad(x).shape(), "undefined");
}

TEST(Backward, RunsTwiceOnlyIfTheGraphIsRetained) {
  const DistTensor x = one_two_three();
  const DistTensor loss = sum(x * x);
  backward(loss, {.retain_graph = true});
  backward(loss);
  EXPECT_ERROR(backward(loss), "already freed what mul saved");
  EXPECT_EQ(values(grad(x)), (Numbers{4, 8, 12}));
}

TEST(Backward, NamesTheOpWhoseSavedTensorChanged) {
  const DistTensor w = leaf(noise({4, 4}, line()));
  const DistTensor x = leaf(noise({4, 4}, line(), {Shard(0)}));
  const DistTensor loss = sum(linear(x, w));
  update_in_place(w);
  EXPECT_ERROR(backward(loss), "linear: float64[4,4] {x:R}, which it saved for backward, has been changed");
  backward(sum(x));
  EXPECT_EQ(values(grad(x)), Numbers(16, 1));
}

TEST(Backward, SeesAChangeToAWeightThatWasGatheredForTheOp) {
  const DistTensor w = leaf(noise({4, 4}, line(), {Shard(0)}));
  const DistTensor loss = sum(linear(leaf(noise({64, 4}, line(), {Shard(0)})), w));
  update_in_place(w);
  EXPECT_ERROR(backward(loss), "linear: ");
}

TEST(Backward, FreesWhatWasSaved) {
  const DistTensor x = leaf(noise({1000}, line()));
  const std::int64_t before = memory_stats(Device::kCpu).live_bytes;
  const DistTensor loss = sum(tanh(exp(x) * x));
  backward(loss);
  EXPECT_EQ(memory_stats(Device::kCpu).live_bytes - before, x.local().nbytes() + loss.local().nbytes());
}

TEST(Backward, RunsAndFreesAChainOfAMillionOps) {
  if (world_size() > 1) GTEST_SKIP() << "one rank shows it";
  const DistTensor x = leaf(tensor({3}, {}, line()));
  const DistTensor one = tensor({1}, {}, line());
  const std::int64_t before = memory_stats(Device::kCpu).live_bytes;
  for (const bool runs : {false, true}) {
    DistTensor y = x;
    for (int i = 0; i < 500'000; ++i) y = y * one + 1;
    EXPECT_EQ(item<double>(y), 500'003);
    if (runs) backward(y);
  }
  EXPECT_EQ(item<double>(grad(x)), 1);
  EXPECT_EQ(memory_stats(Device::kCpu).live_bytes - before, sizeof(double));
}

TEST(Gradients, ReturnsThoseOfChosenTensorsAndTouchesNoLeaf) {
  const DistTensor x = one_two_three();
  const DistTensor unused = one_two_three();
  const DistTensor middle = x * 2;
  const std::vector<DistTensor> found = gradients({sum(middle * middle), sum(x)}, {middle, x, unused});
  EXPECT_EQ(values(found[0]), (Numbers{4, 8, 12}));
  EXPECT_EQ(values(found[1]), (Numbers{9, 17, 25}));
  EXPECT_EQ(values(found[2]), (Numbers{0, 0, 0}));
  EXPECT_FALSE(found[1].requires_grad());
  EXPECT_FALSE(grad(x).defined());
}

TEST(Gradients, CanBeDifferentiatedAgainAndAgain) {
  const DistTensor x = one_two_three();
  DistTensor derivative = pow(reshard(x, {Replicate()}), 4);
  for (int order = 0; order < 3; ++order) derivative = gradients({sum(derivative)}, {x}, {}, {.create_graph = true})[0];
  EXPECT_EQ(values(derivative), (Numbers{24, 48, 72}));
}

TEST(Gradients, OfARecordedBackwardStayOnTheTape) {
  const DistTensor w = leaf(tensor({2}, {}, line()));
  backward(sum(detach(one_two_three()) * w * w), {.create_graph = true});
  const DistTensor slope = grad(w);
  set_grad(w, {});
  backward(slope * slope);
  EXPECT_EQ(item<double>(slope), 24);
  EXPECT_EQ(item<double>(grad(w)), 2 * 24 * 12);
}

TEST(Hooks, SeeTheWholeGradientOnceAndMayReplaceIt) {
  const DistTensor w = leaf(tensor({2}, {}, line()));
  const DistTensor x = detach(one_two_three());
  Numbers seen;
  const HookHandle handle = register_hook(w, [&](const DistTensor& g) {
    EXPECT_EQ(g.dist_attr(), w.dist_attr());
    seen.push_back(item<double>(g));
    return g * 10;
  });
  const DistTensor product = x * w;
  register_hook(product, [](const DistTensor& g) { return -g; });
  backward(sum(product) + w);
  handle.remove();
  backward(w * 1);
  EXPECT_EQ(seen, Numbers{-5});
  EXPECT_EQ(item<double>(grad(w)), -49);

  register_hook(w, [](const DistTensor& g) { return reshape(g, {1}); });
  EXPECT_ERROR(backward(w * 1), "a gradient hook gave");
}

TEST(NoGrad, RecordsNothingUntilTurnedOff) {
  const DistTensor x = one_two_three();
  const NoGrad off;
  EXPECT_FALSE((x * x).requires_grad());
  EXPECT_FALSE(reshard(x, {Replicate()}).requires_grad());
  const NoGrad on(false);
  EXPECT_TRUE((x * x).requires_grad());
}

struct Block {
  DistTensor x = leaf(noise({6, 8}, grid(), {Shard(0), Replicate()}));
  DistTensor up = leaf(noise({16, 8}, grid(), {Replicate(), Shard(0)}));
  DistTensor down = leaf(noise({8, 16}, grid(), {Replicate(), Shard(1)}));

  DistTensor operator()(const DistTensor& in) const { return linear(dropout(gelu(linear(in, up)), 0.5), down); }
};

TEST(Recompute, GivesTheSameBitsWithDropoutAndKeepsLess) {
  std::vector<Numbers> results[2];
  std::int64_t kept[2];
  RandomState after[2];
  for (const int again : {0, 1}) {
    manual_seed(3);
    const Block block;
    const auto twice = [=] { return block(recompute([=] { return block(block.x); })); };
    const std::int64_t before = memory_stats(Device::kCpu).live_bytes;
    const DistTensor y = again == 1 ? recompute(twice) : block(block(block.x));
    kept[again] = memory_stats(Device::kCpu).live_bytes - before - y.local().nbytes();
    backward(sum(dropout(y, 0.25)));
    after[again] = random_state();
    results[again] = {values(y), values(grad(block.x)), values(grad(block.up)), values(grad(block.down))};
  }
  EXPECT_EQ(results[0], results[1]);
  EXPECT_EQ(after[0], after[1]);
  EXPECT_GT(kept[0], 0);
  EXPECT_EQ(kept[1], 0);
}

TEST(Recompute, CanBeDifferentiatedTwice) {
  const DistTensor x = one_two_three();
  const DistTensor slope = gradients({sum(recompute([=] { return x * x * x; }))}, {x}, {}, {.create_graph = true})[0];
  backward(sum(slope));
  EXPECT_EQ(values(grad(x)), (Numbers{6, 12, 18}));
}

TEST(Recompute, RefusesAFunctionThatChanged) {
  const DistTensor x = one_two_three();
  int calls = 0;
  const DistTensor y = recompute([&] { return ++calls == 1 ? exp(x) : exp(exp(x)); });
  const RandomState state = random_state();
  EXPECT_ERROR(backward(sum(y)), "other ops the second time");
  EXPECT_EQ(random_state(), state);
}

TEST(Recompute, RefusesAWeightThatChangedEvenIfOnlyACopyWasSaved) {
  const DistTensor w = leaf(noise({4, 4}, line(), {Shard(0)}));
  const DistTensor x = leaf(noise({64, 4}, line(), {Shard(0)}));
  const DistTensor y = recompute([=] { return linear(cast(x, DType::kFloat32), cast(w, DType::kFloat32)); });
  update_in_place(w);
  EXPECT_ERROR(backward(sum(y)), "recompute: the parameter float64[4,4] {x:S0} has been changed");
}

}  // namespace
}  // namespace meshgrad::test
