#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

// Attention as plain ops, with the weights that `visible` marks.
AttentionOutputs plain_attention(const TensorList& qkv, const DistTensor& visible) {
  const DistTensor& q = qkv[0];
  const auto by_head = [&](const DistTensor& x) {
    const std::int64_t group = q.size(2) / x.size(2);
    return transpose(index_select(x, 2, cast(arange(q.size(2), q.mesh()) / group, DType::kInt64)), 1, 2);
  };
  const DistTensor products = matmul(by_head(q), transpose(by_head(qkv[1]), 2, 3)) / std::sqrt(q.size(3));
  const DistTensor scores = where(visible, products, -INFINITY);
  return {transpose(matmul(softmax(scores, -1), by_head(qkv[2])), 1, 2), logsumexp(scores, -1)};
}

// Five queries, seven keys, and a value size of its own.
TensorList operands(std::int64_t key_heads, const Mesh& mesh = line()) {
  manual_seed(6);
  return {noise({2, 5, 4, 2}, mesh), noise({2, 7, key_heads, 2}, mesh), noise({2, 7, key_heads, 3}, mesh)};
}

DistTensor everything() { return ones({5, 7}, line(), {}, {DType::kBool}); }

constexpr CheckOpOptions kSample{.max_layouts = 60};

TEST(Attention, IsCausalFromAQueryOffsetWithGroupedHeads) {
  const auto op = [](const TensorList& in) {
    return attention(in[0], in[1], in[2], {.causal = true, .query_offset = 2});
  };
  for (const int key_heads : {4, 2, 1}) {
    const TensorList qkv = operands(key_heads);
    EXPECT_TRUE(close(op(qkv), plain_attention(qkv, tril(everything(), 2)).out));
    check_op(op, operands(key_heads, grid()), kSample);
  }
}

TEST(Attention, TakesABoolMaskAndGivesItsLogSumExp) {
  TensorList inputs = operands(2);
  inputs.push_back(logical_or(rand({2, 1, 5, 7}, line()) < 0.5, arange(7, line()) == 3));
  const auto op = [](const TensorList& in) {
    const AttentionOutputs outputs = attention_with_lse(in[0], in[1], in[2], {.mask = in[3]});
    return TensorList{outputs.out, outputs.lse};
  };
  EXPECT_TRUE(close(op(inputs)[0], plain_attention(inputs, inputs[3]).out));
  EXPECT_TRUE(close(op(inputs)[1], plain_attention(inputs, inputs[3]).lse));
  check_op(op, inputs, kSample);
  check_op([&](const TensorList& in) { return op(in)[0]; }, inputs, kSample);
}

TEST(Attention, GivesZerosForAQueryThatSeesNoKey) {
  const auto op = [](const TensorList& in) {
    return attention(in[0], in[1], in[2], {.causal = true, .query_offset = -2});
  };
  EXPECT_EQ(item<double>(norm(slice(op(operands(2)), 1, 0, 2))), 0);
  check_op(op, operands(2), kSample);
}

TEST(Attention, DropsTheSameWeightsInEveryLayoutAndInItsComposite) {
  const auto op = [](const TensorList& in) { return attention(in[0], in[1], in[2], {.causal = true, .dropout = 0.3}); };
  const TensorList qkv = operands(2, grid());
  check_op(op, qkv, kSample);
  const std::vector<DistTensor> leaves{leaf(qkv[0]), leaf(qkv[1]), leaf(qkv[2])};
  const DistTensor y = op({leaves[0], leaves[1], leaves[2]});
  EXPECT_FALSE(close(y, attention(qkv[0], qkv[1], qkv[2], {.causal = true})));
  const std::vector<DistTensor> recorded = gradients({y}, leaves, {detach(y)}, {.create_graph = true});
  const std::vector<DistTensor> fused = gradients({y}, leaves, {detach(y)});
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(close(recorded[i], fused[i]));
}

TEST(Attention, NeedsNoCommunicationByBatchHeadOrQuery) {
  for (const int dim : {0, 1, 2}) {
    const Placement keys = dim == 1 ? Placement(Replicate()) : Shard(dim);
    const DistTensor q = leaf(noise({3, 5, 24, 2}, line(), {Shard(dim)}));
    const DistTensor kv = leaf(noise({3, 5, 12, 2}, line(), {keys}));
    DistTensor y;
    EXPECT_EQ(communication_of([&] { y = attention(q, kv, kv, {.causal = true}); }).collectives(), 0);
    EXPECT_EQ(y.placements(), q.placements());
    // Only the keys and values of split queries have a gradient to sum.
    EXPECT_EQ(communication_of([&] { backward(y, ones_like(y)); }).collectives(), int{dim == 1 && world_size() > 1});
  }
}

TEST(Attention, TakesPackedOperands) {
  const DistTensor qkv = noise({2, 3, 3, 3, 2}, grid());
  const auto op = [](const TensorList& in) { return packed_attention(in[0], {.causal = true}); };
  EXPECT_TRUE(close(op({qkv}), attention(select(qkv, 3, 0), select(qkv, 3, 1), select(qkv, 3, 2), {.causal = true})));
  check_op(op, {qkv});
}

TEST(AttentionBackward, AddsUpOverBlocksOfKeysInEveryLayout) {
  TensorList inputs = operands(2);
  inputs.push_back(noise({2, 5, 4, 3}, line()));
  const auto by_blocks = [](const TensorList& in) {
    const AttentionOutputs forward = attention_with_lse(in[0], in[1], in[2], {.causal = true, .query_offset = 2});
    const auto block = [&](int start, int stop) {
      return attention_backward(in[3], in[0], slice(in[1], 1, start, stop), slice(in[2], 1, start, stop), forward,
                                {.causal = true, .query_offset = 2 - start});
    };
    const AttentionGrads a = block(0, 4);
    const AttentionGrads b = block(4, 7);
    return TensorList{a.q + b.q, concat({a.k, b.k}, 1), concat({a.v, b.v}, 1)};
  };
  const std::vector<DistTensor> leaves{leaf(inputs[0]), leaf(inputs[1]), leaf(inputs[2])};
  const DistTensor y = plain_attention({leaves[0], leaves[1], leaves[2]}, tril(everything(), 2)).out;
  const std::vector<DistTensor> expected = gradients({y}, leaves, {inputs[3]});
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(close(by_blocks(inputs)[i], expected[i]));
  check_op(by_blocks, inputs, {.gradients = false, .max_layouts = 60});
}

TEST(Attention, RefusesOperandsThatDoNotFit) {
  const TensorList qkv = operands(3);
  EXPECT_ERROR(attention(qkv[0], qkv[1], qkv[2]), "multiple of the 3 key heads");
  EXPECT_ERROR(attention(qkv[0], qkv[0], qkv[0], {.mask = everything()}), "must broadcast");
  EXPECT_ERROR(attention(qkv[0], qkv[0], qkv[0], {.mask = arange(5, line())}), "bools or floats");
  EXPECT_ERROR(packed_attention(qkv[0]), "heads, 3, size");
}

TEST(Rope, ContinuesFromAFirstPosition) {
  const DistTensor x = noise({1, 7, 2, 4}, line(), {Shard(1)});
  EXPECT_TRUE(close(rope(reshard(slice(x, 1, 3, 7), {Shard(1)}), 100, 3), slice(rope(x, 100), 1, 3, 7)));
}

}  // namespace
}  // namespace meshgrad::test
