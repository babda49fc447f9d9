// A Llama-style block that says nothing of ranks, and is made tensor parallel by its plan alone.
#include "train/fixture.h"

namespace meshgrad::test {
namespace {

constexpr std::int64_t kBatch = 3, kPositions = 5, kWidth = 10, kSize = 4, kHidden = 14;

struct Heads {
  std::int64_t queries;
  std::int64_t groups;
};

struct LlamaBlock : nn::Module {
  LlamaBlock(const nn::Scope& scope, Heads heads)
      : Module(scope),
        attention_norm(scope / "attention_norm", kWidth),
        query(scope / "query", Shape{kWidth}, Shape{heads.queries, kSize}, {.bias = false}),
        key(scope / "key", Shape{kWidth}, Shape{heads.groups, kSize}, {.bias = false}),
        value(scope / "value", Shape{kWidth}, Shape{heads.groups, kSize}, {.bias = false}),
        out(scope / "out", Shape{heads.queries, kSize}, Shape{kWidth}, {.bias = false}),
        mlp_norm(scope / "mlp_norm", kWidth),
        gate(scope / "gate", kWidth, kHidden, {.bias = false}),
        up(scope / "up", kWidth, kHidden, {.bias = false}),
        down(scope / "down", kHidden, kWidth, {.bias = false}) {}

  DistTensor operator()(const DistTensor& x, nn::KeyValueCache& cache) const {
    const std::int64_t first = cache.positions();
    const DistTensor a = attention_norm(x);
    cache.append(rope(key(a), 10000, first), value(a));
    const DistTensor queries = rope(query(a), 10000, first);
    const DistTensor y = x + out(attention(queries, cache.keys, cache.values, {.causal = true, .query_offset = first}));
    const DistTensor b = mlp_norm(y);
    return y + down(silu(gate(b)) * up(b));
  }

  DistTensor operator()(const DistTensor& x) const {
    nn::KeyValueCache cache;
    return (*this)(x, cache);
  }

  nn::RMSNorm attention_norm;
  nn::Linear query, key, value, out;
  nn::RMSNorm mlp_norm;
  nn::Linear gate, up, down;
};

LlamaBlock make_block(const Mesh& mesh, Heads heads) {
  nn::Plan plan{.mesh = mesh, .dtype = DType::kFloat64};
  for (const char* name : {"query.weight", "key.weight", "value.weight", "gate.weight", "up.weight"})
    plan.placements.push_back({name, "tp", Shard(0)});
  for (const char* name : {"out.weight", "down.weight"}) plan.placements.push_back({name, "tp", Shard(1)});
  manual_seed(1);
  const LlamaBlock block(plan, heads);
  for (const nn::RMSNorm& norm : {block.attention_norm, block.mlp_norm})
    nn::assign(norm.weight.tensor(), rand({kWidth}, mesh) + 0.5);
  return block;
}

DistTensor make_input(const Mesh& mesh) {
  Placements by_row(mesh.num_axes());
  if (mesh.has_axis("dp")) by_row[mesh.axis("dp")] = Shard(0);
  manual_seed(2);
  return trainable(randn({kBatch, kPositions, kWidth}, mesh, by_row, {DType::kFloat64}));
}

// The block's formulas, with none of rms_norm, rope, attention and silu.
DistTensor by_formula(const LlamaBlock& block, const DistTensor& x, Heads heads) {
  const auto normed = [](const DistTensor& v, const nn::RMSNorm& norm) {
    return v / sqrt(mean(v * v, -1, true) + 1e-6) * norm.weight();
  };
  const auto range = [&](std::int64_t count) { return cast(arange(count, x.mesh()), DType::kFloat64); };
  const DistTensor angles = unsqueeze(range(kPositions), 1) * pow(10000, range(kSize / 2) * -2 / kSize);
  const auto turned = [&](const DistTensor& v) {
    const std::vector<DistTensor> half = split(v, {kSize / 2, kSize / 2}, -1);
    return concat({half[0] * cos(angles) - half[1] * sin(angles), half[1] * cos(angles) + half[0] * sin(angles)}, -1);
  };
  const DistTensor a = normed(x, block.attention_norm);
  const DistTensor future = unsqueeze(range(kPositions), 1) < range(kPositions);
  DistTensor y = x;
  for (std::int64_t head = 0; head < heads.queries; ++head) {
    const std::int64_t group = head / (heads.queries / heads.groups);
    const DistTensor keys = transpose(turned(select(block.key(a), 2, group)), 1, 2);
    const DistTensor scores = matmul(turned(select(block.query(a), 2, head)), keys) / std::sqrt(kSize);
    const DistTensor mixed =
        matmul(softmax(masked_fill(scores, future, -INFINITY), -1), select(block.value(a), 2, group));
    y = y + linear(mixed, select(block.out.weight(), 1, head));
  }
  const DistTensor b = normed(y, block.mlp_norm);
  return y + block.down(block.gate(b) / (1 + exp(-block.gate(b))) * block.up(b));
}

TEST(Llama, ValuesAndGradientsFollowTheFormulasOnAnyMesh) {
  // Groups that divide over the ranks, that do not, and that are fewer than the ranks.
  for (const Heads heads : {Heads{8, 4}, Heads{6, 3}, Heads{5, 1}}) {
    const LlamaBlock reference = make_block(Mesh::local(), heads);
    const DistTensor whole = make_input(Mesh::local());
    const DistTensor expected = by_formula(reference, whole, heads);
    backward(sum(sin(expected)));
    for (const Mesh& mesh : {Mesh({{"tp", 4}}), square(), Mesh({{"tp", 3}}, {3, 1, 0})}) {
      SCOPED_TRACE(testing::Message() << heads.queries << " heads on " << mesh);
      const LlamaBlock block = make_block(mesh, heads);
      const DistTensor x = make_input(mesh);
      const DistTensor y = block(x);
      backward(sum(sin(y)));
      expect_close(y, expected, 1e-10);
      expect_close(grad(x), grad(whole), 1e-10);
      for (std::size_t i = 0; const NamedTensor& parameter : block.named_parameters())
        expect_close(grad(parameter.tensor), grad(reference.named_parameters()[i++].tensor), 1e-10);
    }
  }
}

TEST(Llama, EachPassCostsTwoAllReduces) {
  const Mesh mesh({{"tp", 4}});
  const LlamaBlock block = make_block(mesh, {8, 4});
  const DistTensor x = make_input(mesh);
  DistTensor y;
  const CommStats forward = traffic_of([&] { y = block(x); });
  for (const CommStats& pass : {forward, traffic_of([&] { backward(sum(y)); })}) {
    EXPECT_EQ(pass.all_reduces, 2);
    EXPECT_EQ(pass.collectives(), 2);
    EXPECT_EQ(pass.bytes, 2 * x.numel() * 8);
  }
}

TEST(Llama, ACacheGivesTheSameOutputsAndStaysShardedByHead) {
  const Mesh mesh({{"tp", 4}});
  const LlamaBlock block = make_block(mesh, {8, 4});
  const DistTensor x = make_input(mesh);
  nn::KeyValueCache cache;
  std::vector<DistTensor> outputs;
  for (const DistTensor& part : split(x, {2, 1, 2}, 1)) outputs.push_back(block(part, cache));
  expect_close(concat(outputs, 1), block(x), 1e-10);
  EXPECT_EQ(cache.keys.placements(), Placements{Shard(2)});
}

}  // namespace
}  // namespace meshgrad::test
