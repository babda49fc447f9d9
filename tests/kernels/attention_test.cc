#include "meshgrad/kernels/internal/attention.h"

#include <algorithm>
#include <cmath>

#include "kernels/fixture.h"
#include "meshgrad/kernels/cpu/bfloat16_method.h"
#include "meshgrad/kernels/internal/attention_blocks.h"
#include "meshgrad/kernels/internal/rope.h"

namespace meshgrad::kernels::test {
namespace {

struct Sums {
  explicit Sums(std::size_t count) : totals(count), magnitudes(count) {}

  void add_scaled(double factor, const double* x, std::int64_t count, std::int64_t at) {
    for (std::int64_t i = 0; i < count; ++i) {
      totals[at + i] += factor * x[i];
      magnitudes[at + i] += std::fabs(factor * x[i]);
    }
  }

  testing::AssertionResult are_in(const DenseTensor& tensor, double roundings) const {
    const bool rounds_factors =
        tensor.dtype() == DType::kBFloat16 && cpu::bfloat16_method() == cpu::BFloat16Method::kPairs;
    return rounds_factors ? near_with_rounded_terms(tensor, totals, roundings, magnitudes)
                          : near(tensor, totals, roundings);
  }

  Values totals;
  Values magnitudes;
};

// The values of a Heads' tensor, and a gradient of the same layout.
struct Operand {
  explicit Operand(const Heads& layout) : heads(layout), x(values(layout.tensor)), grad(x.size()) {}

  std::int64_t at(std::int64_t batch, std::int64_t position, std::int64_t head) const {
    return ((batch * heads.positions() + position) * heads.heads() + head) * heads.head_stride() + heads.first();
  }

  Heads heads;
  Values x;
  Sums grad;
};

double dot(const double* a, const double* b, std::int64_t count) {
  double sum = 0;
  for (std::int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// Attention and its gradients, a query at a time. Like the kernel, it takes the sum that softmax's gradient subtracts
// from the output as it was stored.
struct Expected {
  Expected(const Attention& attention, In upstream, In stored)
      : a(attention), q(a.q), k(a.k), v(a.v), g({upstream}), stored_out(values(stored)), out(g.x.size()) {
    if (a.mask.defined()) mask = values(a.mask);
    if (a.documents.defined()) documents = values(a.documents);
    if (a.key_lengths.defined()) lengths = values(a.key_lengths);
    const Shape queries{a.q.batch(), a.q.heads(), a.q.positions()};
    for (std::int64_t i = 0; i < queries.numel(); ++i) add_query(index_of(i, queries));
  }

  double kept(const Shape& index) const {
    if (a.dropout == 0) return 1;
    std::int64_t element = 0;
    for (int dim = 0; dim < 4; ++dim) element = element * a.draw.shape[dim] + a.draw.offset[dim] + index[dim];
    return philox(a.draw.key, element / 4).words[element % 4] < dropout_threshold(a.dropout) ? 0 : 1 / (1 - a.dropout);
  }

  double addend(const Shape& index) const {
    const std::int64_t ahead = index[3] - index[2] - a.query_offset;
    const auto id = [&](std::int64_t column) {
      return documents[position_of({index[0], column}, a.documents.shape())];
    };
    if ((a.causal && ahead > 0) || (a.window > 0 && std::abs(ahead) >= a.window) ||
        (!documents.empty() && id(a.first_document + index[2]) != id(index[3])) ||
        (!lengths.empty() && index[3] >= lengths[index[0]])) {
      return -kInf;
    }
    if (mask.empty()) return 0;
    const double element = mask[position_of(index, a.mask.shape())];
    return a.mask.dtype() == DType::kBool ? std::log(element) : element;
  }

  void add_query(const Shape& query) {
    const auto [batch, head, position] = std::array{query[0], query[1], query[2]};
    const std::int64_t key_head = (a.first_head + head) / a.group();
    const std::int64_t q_at = q.at(batch, position, head);
    const std::int64_t g_at = g.at(batch, position, head);
    Values weights;
    double total = 0;
    for (std::int64_t j = 0; j < a.keys(); ++j) {
      const double bias = addend({batch, head, position, j});
      weights.push_back(std::exp(a.scale * dot(&q.x[q_at], &k.x[k.at(batch, j, key_head)], a.q.size()) + bias));
      total += weights.back();
    }
    lse.push_back(std::log(total));
    const double delta = dot(&g.x[g_at], &stored_out[g_at], a.v.size());
    for (std::int64_t j = 0; j < std::ssize(weights) && total > 0; ++j) {
      const std::int64_t k_at = k.at(batch, j, key_head);
      const std::int64_t v_at = v.at(batch, j, key_head);
      const double p = weights[j] / total;
      const double keep = kept({batch, head, position, j});
      const double ds = a.scale * p * (keep * dot(&g.x[g_at], &v.x[v_at], a.v.size()) - delta);
      out.add_scaled(p * keep, &v.x[v_at], a.v.size(), g_at);
      v.grad.add_scaled(p * keep, &g.x[g_at], a.v.size(), v_at);
      q.grad.add_scaled(ds, &k.x[k_at], a.q.size(), q_at);
      k.grad.add_scaled(ds, &q.x[q_at], a.q.size(), k_at);
    }
  }

  const Attention& a;
  Operand q, k, v, g;
  Values mask, documents, lengths, stored_out, lse;
  Sums out;
};

struct Case {
  std::int64_t batch, queries, keys, heads, key_heads, size, v_size;
  bool causal = false;
  std::int64_t query_offset = 0;
  Shape mask = {};
  double dropout = 0;
  std::optional<DType> mask_dtype;
  std::int64_t window = 0;
  std::vector<Values> document_starts;  // for each row of ids
  Values lengths;
  std::optional<std::int64_t> used_keys;
  std::optional<std::int64_t> group;
  std::int64_t first_head = 0;
};

const Case kCases[] = {
    {2, 5, 7, 4, 2, 9, 19},
    {1, 37, 140, 1, 1, 5, 3, true, 103},
    {1, 70, 9, 2, 1, 3, 4, true, -35},
    {2, 1, 270, 2, 2, 17, 8, true, 260},
    {2, 6, 131, 2, 1, 4, 4, false, 0, {2, 1, 6, 131}, 0.3},
    {2, 34, 5, 2, 2, 4, 4, true, 0, {1, 2, 1, 5}},
    {1, 3, 5, 1, 1, 4, 4, false, 0, {1, 1, 3, 1}, 0.5},
    {1, 3, 0, 2, 2, 4, 4},
    {1, 0, 3, 2, 2, 4, 4},
    {2, 3, 3, 0, 0, 4, 4},
    {1, 5, 131, 1, 1, 2, 2, false, 0, {1, 1, 1, 131}, 0, DType::kBool},
    {1, 2, 9, 3, 1, 2, 2, false, 0, {1, 3, 2, 9}, 0.2, DType::kBool, 4},
    {1, 45, 190, 1, 1, 2, 3, true, 140, {}, 0.2, {}, 21},
    {1, 40, 150, 1, 1, 2, 3, false, 60, {1, 1, 1, 150}, 0, {}, 70},
    {2, 50, 50, 2, 1, 3, 2, true, 0, {}, 0.3, {}, 0, {{1, 3, 41}, {17}}},
    {2, 9, 30, 1, 1, 3, 2, false, 11, {}, 0, {}, 0, {{4, 13, 14, 25}}, {14, 30}},
    {3, 6, 8, 2, 2, 3, 2, true, 0, {}, 0, {}, 3, {}, {0, 2, 8}},
    {2, 2, 200, 35, 1, 2, 2, true, 140, {}, 0.1, {}, 135, {}, {}, 142},
    {1, 5, 5, 6, 4, 2, 2, true, 0, {}, 0.1, {}, 0, {}, {}, {}, 3, 2},
    {2, 64, 64, 4, 1, 32, 2, true},
    {1, 161, 161, 2, 1, 64, 64, true},
    {1, 99, 277, 1, 1, 33, 71, true, 178, {}, 0, {}, 0, {{7, 134, 201}}},
};

Values document_ids(const Case& c) {
  Values ids;
  for (const Values& starts : c.document_starts) {
    for (std::int64_t i = 0; i < c.keys; ++i) ids.push_back(2 * (std::ranges::upper_bound(starts, i) - starts.begin()));
  }
  return ids;
}

TEST_P(Kernels, AttentionAndItsGradients) {
  for (const Case& c : kCases) {
    for (const DType dtype : kFloats) {
      SCOPED_TRACE(testing::Message() << "case " << &c - kCases << " in " << dtype);
      Attention a{.q = {random({c.batch, c.queries, c.heads, c.size}, dtype)},
                  .k = {random({c.batch, c.keys, c.key_heads, c.size}, dtype)},
                  .v = {random({c.batch, c.keys, c.key_heads, c.v_size}, dtype)},
                  .scale = c.size > 32 ? 0.125 : 0.4,
                  .causal = c.causal,
                  .query_offset = c.query_offset,
                  .dropout = c.dropout,
                  .draw = {{3, 4}, {2, 5, 11, c.keys}, {7, 1, 2, 0}},
                  .window = c.window,
                  .first_document = c.query_offset,
                  .used_keys = c.used_keys,
                  .heads_per_key_head = c.group,
                  .first_head = c.first_head};
      if (!c.mask.empty()) {
        // Hides a whole first tile of keys from the first query, or else all of its keys.
        Values mask = values(random(c.mask, c.mask_dtype.value_or(dtype)));
        std::fill_n(mask.begin(), std::min<std::int64_t>(c.mask[3], 129), c.mask_dtype ? 0 : -kInf);
        a.mask = tensor(c.mask, c.mask_dtype.value_or(dtype), mask);
      }
      if (!c.document_starts.empty()) {
        a.documents = a.key_documents = tensor({std::ssize(c.document_starts), c.keys}, DType::kInt32, document_ids(c));
      }
      if (!c.lengths.empty()) a.key_lengths = tensor({c.batch}, DType::kInt64, c.lengths);
      const DenseTensor g = random({c.batch, c.queries, c.heads, c.v_size}, dtype);
      const DenseTensor out = blank(g.shape(), dtype);
      const Shape rows{c.batch, c.heads, c.queries};
      const Statistics statistics{blank(rows, wide(dtype)), blank(rows, wide(dtype))};
      const auto like = [&](const Heads& heads) { return Heads{blank(heads.tensor.shape(), dtype)}; };
      const auto [dq, dk, dv] = std::array{like(a.q), like(a.k), like(a.v)};
      attention(a, out, statistics);
      attention_grad(a, g, out, statistics, dq, dk, dv);
      const Expected expected(a, g, out);
      EXPECT_TRUE(expected.out.are_in(out, 64));
      EXPECT_TRUE(near(statistics.lse, expected.lse, 64));
      EXPECT_TRUE(expected.q.grad.are_in(dq.tensor, 256));
      EXPECT_TRUE(expected.k.grad.are_in(dk.tensor, 256));
      EXPECT_TRUE(expected.v.grad.are_in(dv.tensor, 256));
    }
  }
}

TEST_P(Kernels, AttentionBlocksHoldOnlyWhatIsSeen) {
  const Heads x{blank({1, 8, 1, 2}, DType::kFloat32)};
  const DenseTensor documents = tensor({1, 8}, DType::kInt64, {0, 0, 0, 4, 4, 4, 4, 9});
  const std::vector<Block> blocks = visible_blocks({.q = x,
                                                    .k = x,
                                                    .v = x,
                                                    .causal = true,
                                                    .window = 2,
                                                    .documents = documents,
                                                    .key_documents = documents,
                                                    .key_lengths = tensor({1}, DType::kInt64, {5})});
  ASSERT_EQ(blocks.size(), 2);
  EXPECT_EQ(blocks[0].queries, (Range{0, 3}));
  EXPECT_EQ(blocks[0].keys, (Range{0, 3}));
  EXPECT_EQ(blocks[1].queries, (Range{3, 6}));
  EXPECT_EQ(blocks[1].keys, (Range{3, 5}));
}

TEST_P(Kernels, AttentionOnPackedHeads) {
  const DType dtype = DType::kFloat32;
  const DenseTensor packed = random({1, 128, 2, 3, 64}, dtype);
  const Attention a{.q = {packed, 0}, .k = {packed, 1}, .v = {packed, 2}, .scale = 0.125, .causal = true};
  const DenseTensor g = random({1, 128, 2, 64}, dtype);
  const DenseTensor out = blank(g.shape(), dtype);
  const DenseTensor lse = blank({1, 2, 128}, dtype);
  const DenseTensor grad = blank(packed.shape(), dtype);
  attention(a, out, {lse});
  attention_grad(a, g, out, {lse}, {grad, 0}, {grad, 1}, {grad, 2});
  Expected expected(a, g, out);
  expected.q.grad.add_scaled(1, expected.k.grad.totals.data(), packed.numel(), 0);
  expected.q.grad.add_scaled(1, expected.v.grad.totals.data(), packed.numel(), 0);
  EXPECT_TRUE(expected.out.are_in(out, 64));
  EXPECT_TRUE(expected.q.grad.are_in(grad, 256));
}

TEST_P(Kernels, AttentionKeepsANan) {
  const DType dtype = DType::kFloat32;
  const DenseTensor finite = random({1, 2, 1, 1}, dtype);
  const Attention a{.q = {finite}, .k = {tensor(finite.shape(), dtype, {kNan, 1})}, .v = {finite}, .causal = true};
  const DenseTensor out = blank(finite.shape(), dtype);
  attention(a, out, {blank({1, 1, 2}, dtype)});
  EXPECT_TRUE(equals(out, {kNan, kNan}));
}

TEST_P(Kernels, RopeTurnsPairsAtLargePositions) {
  const Shape shape{2, 3, 2, 10};
  Values frequencies;
  for (int i = 0; i < 5; ++i) frequencies.push_back(std::pow(500.0, -i / 5.0));
  for (const DType dtype : kFloats) {
    for (const bool inverse : {false, true}) {
      const DenseTensor x = random(shape, dtype);
      const Values before = values(x);
      Values expected(before.size());
      for (std::int64_t i = 0; i < x.numel(); ++i) {
        const Shape index = index_of(i, shape);
        const double angle = (inverse ? -1 : 1) * (100000 + index[1]) * frequencies[index[3] % 5];
        expected[i] = before[i] * std::cos(angle) + (index[3] < 5 ? -before[i + 5] : before[i - 5]) * std::sin(angle);
      }
      const DenseTensor out = blank(shape, dtype);
      rope(x, {.frequencies = frequencies, .first_position = 100000, .inverse = inverse}, out);
      EXPECT_TRUE(near(out, expected));
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::test
