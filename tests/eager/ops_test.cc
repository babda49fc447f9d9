// The ops and corners that the case files do not reach.
#include <numeric>

#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

DistTensor counting(const Shape& shape, const Placements& placements = {Shard(0)}) {
  Numbers numbers(shape.numel());
  std::iota(numbers.begin(), numbers.end(), 1);
  return tensor(numbers, shape, line(), placements);
}

TEST(Creation, GivesTheSameValuesInEveryPlacement) {
  for (const Placement p : Placements{Replicate(), Shard(0), Partial(), Partial(ReduceOp::kMax)}) {
    EXPECT_EQ(values(zeros({2}, line(), {p})), (Numbers{0, 0}));
    EXPECT_EQ(values(ones({2}, line(), {p})), (Numbers{1, 1}));
    EXPECT_EQ(values(full({2}, -2.5, line(), {p})), (Numbers{-2.5, -2.5}));
    EXPECT_EQ(values(arange(5, -2, -3, line(), {p})), (Numbers{5, 2, -1}));
    EXPECT_EQ(values(arange(0, 1, 0.25, line(), {p})), (Numbers{0, 0.25, 0.5, 0.75}));
    EXPECT_EQ(to_vector<bool>(from_vector<bool>({true, false}, {2}, line(), {p})), (std::vector{true, false}));
  }
  EXPECT_EQ(item<std::int64_t>(full({}, INT64_MAX, line(), {}, {DType::kInt64}) - 1), INT64_MAX - 1);
  EXPECT_ERROR(arange(0, 3, 0, line()), "do not lead");
  EXPECT_ERROR(zeros({-1}, line()), "-1");
  EXPECT_ERROR(tensor({1, 2}, {3}, line()), "needs 3 values");
  EXPECT_ERROR(item<float>(ones({2}, line())), "not one");
}

std::vector<Numbers> draws(const Mesh& mesh, const Placements& placements) {
  manual_seed(11);
  const Shape shape{6, 10};
  const DistTensor x = leaf(ones(shape, mesh, placements));
  const DistTensor dropped = dropout(x, 0.5);
  backward(sum(dropped));
  EXPECT_EQ(values(grad(x)), values(dropped));
  return {values(dropped), values(rand(shape, mesh, placements)), values(randn(shape, mesh, placements)),
          values(randn(shape, mesh, placements, {DType::kBFloat16})), values(randint(-5, 5, shape, mesh, placements))};
}

TEST(Random, BitsDoNotFollowTheLayout) {
  const std::vector<Numbers> expected = draws(Mesh::local(), {});
  for (int ranks = 1; ranks <= world_size(); ++ranks) {
    for (const Placement p : Placements{Replicate(), Shard(0), Shard(1), Partial()}) {
      EXPECT_EQ(draws(ranks_from(world_size() - ranks, ranks), {p}), expected) << p << " on " << ranks;
    }
  }
  EXPECT_EQ(draws(grid(), {Shard(1), Shard(1)}), expected);
}

TEST(Random, ReplicasAreEqualWithoutASeed) {
  set_random_state({});
  const DistTensor copies = from_local(to_local(rand({1, 9}, line())), line(), {Shard(0)});
  EXPECT_EQ(values(amax(copies, 0)), values(amin(copies, 0)));
  EXPECT_NE(values(rand({1, 9}, line())), values(amax(copies, 0)));
}

TEST(Random, HasTheRightDistributions) {
  manual_seed(5);
  const Shape shape{100'000};
  const DistTensor normal = noise(shape, line(), {Shard(0)});
  EXPECT_NEAR(item<double>(mean(normal)), 0, 0.015);
  EXPECT_NEAR(item<double>(var(normal)), 1, 0.02);
  EXPECT_NEAR(item<double>(var(rand(shape, line(), {Shard(0)}))), 1.0 / 12, 0.002);
  const DistTensor dice = randint(1, 7, shape, line(), {Shard(0)});
  EXPECT_EQ(values(stack({amin(dice), amax(dice)})), (Numbers{1, 6}));
  const DistTensor dropped = dropout(ones_like(normal), 0.2);
  EXPECT_NEAR(item<double>(mean(dropped)), 1, 0.01);
  EXPECT_EQ(item<double>(amax(dropped)), 1.25);
  EXPECT_EQ(item<double>(norm(dropout(normal, 1))), 0);
  EXPECT_EQ(item<double>(norm(dropout(normal, 0.5, false) - normal)), 0);
  EXPECT_ERROR(dropout(normal, 1.5), "from 0 to 1");
}

TEST(Promotion, FollowsPyTorch) {
  using enum DType;
  const auto of = [](DType dtype, const Shape& shape = {2}) { return ones(shape, line(), {}, {dtype}); };
  EXPECT_EQ((of(kInt64) + of(kFloat16)).dtype(), kFloat16);
  EXPECT_EQ((of(kBFloat16) * of(kFloat16)).dtype(), kFloat32);
  EXPECT_EQ((of(kBool) + of(kUInt8)).dtype(), kUInt8);
  EXPECT_EQ((of(kFloat16) + of(kFloat64, {})).dtype(), kFloat16);
  EXPECT_EQ((of(kInt32) + of(kFloat64, {})).dtype(), kFloat64);
  EXPECT_EQ((of(kInt32) + of(kInt64, {})).dtype(), kInt32);
  EXPECT_EQ((of(kInt32) / of(kInt32)).dtype(), kFloat32);
  EXPECT_EQ((of(kInt32) * 2).dtype(), kInt32);
  EXPECT_EQ((of(kInt32) * 2.5).dtype(), kFloat32);
  EXPECT_EQ((of(kBool) + 1).dtype(), kInt64);
  EXPECT_EQ((2.5 * of(kBFloat16)).dtype(), kBFloat16);
  EXPECT_EQ(sum(of(kBool)).dtype(), kInt64);
  EXPECT_EQ(exp(of(kInt64)).dtype(), kFloat32);
  EXPECT_EQ(concat({of(kInt64), of(kFloat32)}).dtype(), kFloat32);
  EXPECT_EQ(values(of(kUInt8) < 256), (Numbers{1, 1}));
  EXPECT_ERROR(matmul(of(kFloat32), of(kFloat64)), "one dtype");

  const DistTensor narrow = leaf(of(kFloat16));
  backward(sum(narrow * of(kFloat64)));
  EXPECT_EQ(grad(narrow).dtype(), kFloat16);
}

TEST(Scalars, WorkOnEitherSide) {
  const DistTensor x = tensor({1, 2, 4}, {3}, line(), {Shard(0)});
  EXPECT_EQ(values(10 - x), (Numbers{9, 8, 6}));
  EXPECT_EQ(values(8 / x), (Numbers{8, 4, 2}));
  EXPECT_EQ(values(pow(2, x)), (Numbers{2, 4, 16}));
  EXPECT_EQ(values(2 < x), (Numbers{0, 0, 1}));
  EXPECT_EQ(values(logical_or(2 > x, logical_not(x != 4))), (Numbers{1, 0, 1}));
  check_op(
      [](const TensorList& in) { return (3 - in[0]) * (2 / in[0]) + pow(1.5, in[0]) + pow(in[0], in[1]) + erf(in[1]); },
      {x, x / 3});
}

TEST(Plans, AreNotStaleForAnotherScalarDimOrDType) {
  const DistTensor x = counting({2, 2});
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(values(x * 2), (Numbers{2, 4, 6, 8}));
    EXPECT_EQ(values(x * 3), (Numbers{3, 6, 9, 12}));
    EXPECT_EQ(values(sum(x, 0)), (Numbers{4, 6}));
    EXPECT_EQ(values(sum(x, 1)), (Numbers{3, 7}));
    EXPECT_EQ(values(select(x, 1, round)), (Numbers{1.0 + round, 3.0 + round}));
    EXPECT_EQ(values(cast(x / 2, DType::kInt32)), (Numbers{0, 1, 1, 2}));
    EXPECT_EQ(values(cast(x / 2, DType::kBool)), (Numbers{1, 1, 1, 1}));
    // More shapes than a cache holds.
    for (int size = 1; size < 1100; ++size) ASSERT_EQ(item<int>(sum(ones({size}, Mesh::local()))), size);
  }
}

TEST(Mean, DividesTheGlobalSumByTheGlobalCount) {
  EXPECT_EQ(item<double>(mean(counting({1, 2}))), 1.5);
  const DistTensor large = full({4}, 30000, line(), {Shard(0)}, {DType::kFloat16});
  for (const bool keep : {false, true}) {
    const KeepPartial scope(keep);
    EXPECT_EQ(item<double>(mean(large)), 30000);
  }
}

TEST(Sum, OfSixteenBitFloatsDoesNotOverflowOnTheWayInAnyScope) {
  const DistTensor x =
      cast(tensor({6e4, 6e4, 6e4, 6e4, -6e4, -6e4, -6e4, -3e4}, {8}, line(), {Shard(0)}), DType::kFloat16);
  for (const bool keep : {false, true}) {
    const KeepPartial scope(keep);
    EXPECT_EQ(item<double>(sum(x)), 30000) << keep;
  }
}

TEST(CrossEntropy, CountsTheTargetsOfAllRanksWhenOneHasNone) {
  const auto run = [](const Mesh& mesh, const Placements& logits_layout, const Placements& targets_layout) {
    manual_seed(4);
    const DistTensor logits = leaf(noise({6, 5}, mesh, logits_layout));
    const DistTensor loss =
        cross_entropy(logits, from_vector<int>({-100, -100, 1, -100, 4, 0}, {6}, mesh, targets_layout));
    backward(loss);
    return concat({reshape(loss, {1}), flatten(grad(logits))});
  };
  EXPECT_TRUE(close(run(line(), {Shard(0)}, {Shard(0)}), run(Mesh::local(), {}, {})));
  EXPECT_TRUE(close(run(grid(), {Shard(0), Shard(1)}, {Shard(0), Replicate()}), run(Mesh::local(), {}, {})));
}

TEST(CrossEntropy, NeverGathersLogitsThatAreShardedByClass) {
  const DistTensor logits = leaf(noise({6, 1000}, line(), {Shard(1)}));
  const CommStats used = communication_of([&] { backward(cross_entropy(logits, randint(0, 1000, {6}, line()))); });
  EXPECT_EQ(used.collectives(), world_size() > 1 ? 2 : 0);
  EXPECT_LE(used.bytes, 6 * 4 * sizeof(double));
}

TEST(Lookups, RefuseAnIdOutsideTheWholeTable) {
  for (const int id : {-1, 5}) {
    const DistTensor ids = from_vector<int>({0, id}, {2}, line());
    EXPECT_ERROR(embedding(ids, counting({5, 2})), "embedding: ids");
    EXPECT_ERROR(gather(counting({5}), 0, ids), "gather: index");
    EXPECT_ERROR(cross_entropy(counting({2, 5}, {Shard(1)}), ids), "cross_entropy: targets");
  }
}

TEST(TopK, SortsAndPrefersTheLowerIndex) {
  const DistTensor x = tensor({3, 9, 3, 1, 9, 4}, {6}, line(), {Shard(0)});
  EXPECT_EQ(values(topk(x, 4).indices), (Numbers{1, 4, 5, 0}));
  EXPECT_EQ(values(topk(x, 2, 0, false).values), (Numbers{1, 3}));
  EXPECT_EQ(item<int>(argmin(reshape(x, {2, 3}))), 3);
  EXPECT_ERROR(topk(x, 7), "cannot take 7");
  check_op([](const TensorList& in) { return TensorList{topk(in[0], 2, 0).values, topk(in[0], 3).indices}; },
           {noise({5, 3}, grid())});
}

TEST(Masks, UseGlobalPositions) {
  EXPECT_EQ(values(tril(counting({3, 3}))), (Numbers{1, 0, 0, 4, 5, 0, 7, 8, 9}));
  EXPECT_EQ(values(triu(counting({2, 3}, {Shard(1)}), 1)), (Numbers{0, 2, 3, 0, 0, 6}));
  EXPECT_EQ(values(masked_fill(counting({2, 2}), counting({2}) > 1, -INFINITY)), (Numbers{1, -INFINITY, 3, -INFINITY}));
  check_op([](const TensorList& in) { return tril(in[0], -1); }, {noise({2, 5, 3}, grid())});
  check_op([](const TensorList& in) { return masked_fill(in[0], in[1], 2); },
           {noise({5, 3}, line()), noise({3}, line()) > 0});
}

TEST(SliceScatter, ReplacesASliceOutOfPlace) {
  const DistTensor x = counting({5});
  EXPECT_EQ(values(slice_scatter(x, -counting({2}), 0, 1, 5, 2)), (Numbers{1, -1, 3, -2, 5}));
  EXPECT_EQ(values(x), (Numbers{1, 2, 3, 4, 5}));
  EXPECT_ERROR(slice_scatter(x, x, 0, 0, 2), "the slice's shape");
  check_op([](const TensorList& in) { return slice_scatter(in[0], in[1], 1, 1, 3); },
           {noise({3, 5}, line()), noise({3, 2}, line())});
}

TEST(Linear, ContractsAndMakesSeveralDims) {
  const DistTensor x = noise({2, 3, 2}, line());
  const DistTensor w = noise({4, 2, 3, 2}, line());
  const DistTensor b = noise({4, 2}, line());
  EXPECT_TRUE(close(flatten(linear(x, w, b, 2), 1), linear(flatten(x, 1), reshape(w, {8, 6}), flatten(b))));
  check_op([](const TensorList& in) { return linear(in[0], in[1], in[2], 2); }, {x, w, b});
}

TEST(Reshape, KeepsASplitOnlyWhereItIsRight) {
  const std::vector<Shape> shapes{{24}, {2, 12}, {3, 8}, {6, 4}, {8, 1, 3}, {1, 4, 6}, {3, 2, 4}};
  for (const Shape& from : shapes) {
    const auto op = [&](const TensorList& in) {
      TensorList outputs;
      for (const Shape& to : shapes) outputs.push_back(reshape(in[0], to));
      return outputs;
    };
    check_op(op, {noise(from, grid())});
  }
}

TEST(EmptyTensors, PassThroughOpsInEveryLayout) {
  const auto op = [](const TensorList& in) {
    const DistTensor& x = in[0];
    return TensorList{softmax(x, 0),    softmax(x, 1),        sum(x, 0),
                      amax(x, 1),       cumsum(x, 0),         layer_norm(x, in[1], in[1]),
                      matmul(x, in[1]), reshape(x, {3, 0}),   concat({x, unsqueeze(in[1], 0)}),
                      tril(x * in[1]),  slice(in[1], 0, 2, 1)};
  };
  check_op(op, {noise({0, 3}, line()), noise({3}, line())});
}

}  // namespace
}  // namespace meshgrad::test
