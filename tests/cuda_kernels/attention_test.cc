#include "meshgrad/kernels/internal/attention.h"

#include <algorithm>

#include "cuda_kernels/twins.h"

namespace meshgrad::test {
namespace {

struct Case {
  const char* name;
  int64_t batch = 2;
  int64_t queries = 5;
  int64_t keys = 11;
  int64_t heads = 2;
  int64_t key_heads = 2;
  int64_t size = 3;
  int64_t value_size = 3;
  bool causal = false;
  int64_t query_offset = 0;
  double dropout = 0;
  Shape mask;
  bool packed = false;  // q, k and v are parts of one tensor
};

DenseTensor make_mask(Tensors& t, const Shape& shape, DType dtype) {
  if (shape.empty()) return {};
  std::vector<double> values = t.draw(shape.numel());
  for (double& value : values) value = value < -1 ? -kInfinity : value;
  std::fill_n(values.begin(), shape[3], -kInfinity);
  return t.of(values, shape, dtype);
}

void run_attention(Tensors& t, const Case& c, DType dtype) {
  const Shape shapes[] = {{c.batch, c.queries, c.heads, c.size},
                          {c.batch, c.keys, c.key_heads, c.size},
                          {c.batch, c.keys, c.key_heads, c.value_size}};
  const Shape packed{c.batch, c.queries, c.heads, 3, c.size};
  std::vector<kernels::Heads> inputs;
  std::vector<kernels::Heads> grads;
  for (int part = 0; part < 3; ++part) {
    const bool shared = c.packed && part > 0;
    const Shape& shape = c.packed ? packed : shapes[part];
    inputs.push_back({shared ? inputs[0].tensor : t.random(shape, dtype), c.packed ? part : 0});
    grads.push_back({shared ? grads[0].tensor : t.output(shape, dtype), c.packed ? part : 0});
  }
  const kernels::Draw draw{{7, 9}, {c.batch, c.heads + 2, c.queries + 3, c.keys}, {5, 1, 2, 0}};
  const kernels::Attention attention{inputs[0],      inputs[1], inputs[2], make_mask(t, c.mask, dtype), 0.4, c.causal,
                                     c.query_offset, c.dropout, draw};
  const DenseTensor out = t.output(shapes[0].with(3, c.value_size), dtype);
  const DenseTensor lse = t.output({c.batch, c.heads, c.queries}, wide(dtype));
  kernels::attention(attention, out, lse);
  kernels::attention_grad(attention, t.random(out.shape(), dtype), out, lse, grads[0], grads[1], grads[2]);
}

// Tensor cores take 16-bit probabilities, which the CPU does not round.
void expect_attention_twins(const Case& c, DType dtype) {
  expect_twins(text(c.name, ' ', dtype), {element_size(dtype) == 2 ? 2.0 : 64.0, dtype, true},
               [&](Tensors& t) { run_attention(t, c, dtype); });
}

TEST(Attention, EveryOption) {
  const Case cases[] = {
      {.name = "plain"},
      {.name = "no batch", .batch = 0},
      {.name = "no queries", .queries = 0},
      {.name = "no keys", .keys = 0},
      {.name = "no heads", .heads = 0, .key_heads = 0},
      {.name = "packed",
       .batch = 1,
       .queries = 9,
       .keys = 9,
       .size = 16,
       .value_size = 16,
       .causal = true,
       .packed = true},
      {.name = "grouped", .batch = 1, .heads = 6, .value_size = 35, .causal = true, .query_offset = 4, .dropout = 0.3},
      {.name = "blind queries", .causal = true, .query_offset = -2},
      {.name = "only blind queries", .causal = true, .query_offset = -9},
      {.name = "full mask", .dropout = 0.5, .mask = {2, 2, 5, 11}},
      {.name = "key mask", .causal = true, .mask = {2, 1, 1, 11}},
      {.name = "query mask", .mask = {1, 2, 5, 1}},
  };
  for (const DType dtype : kFloats) {
    for (const Case& c : cases) expect_attention_twins(c, dtype);
  }
}

TEST(Attention, SeveralTilesAndLongRows) {
  const Case cases[] = {
      {.name = "two tiles",
       .batch = 1,
       .queries = 261,
       .keys = 40,
       .key_heads = 1,
       .causal = true,
       .query_offset = -230,
       .dropout = 0.2},
      {.name = "a blind tile",
       .batch = 1,
       .queries = 261,
       .heads = 1,
       .key_heads = 1,
       .causal = true,
       .query_offset = -257},
      {.name = "long rows", .batch = 1, .queries = 2, .keys = 8301, .heads = 1, .key_heads = 1, .dropout = 0.2},
  };
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    for (const Case& c : cases) expect_attention_twins(c, dtype);
  }
}

TEST(Attention, Rope) {
  for (const DType dtype : kFloats) {
    for (const Shape& shape : {Shape{0, 3, 2, 4}, Shape{2, 3, 2, 2}, Shape{2, 41, 3, 26}, Shape{1, 3, 2, 32}}) {
      // A float64 angle near 1000 is itself only good to about a thousand roundings.
      expect_twins(text(dtype, shape), {dtype == DType::kFloat64 ? 4096.0 : 16.0}, [&](Tensors& t) {
        const DenseTensor x = t.random(shape, dtype);
        for (const bool inverse : {false, true}) kernels::rope(x, 10000, 1000, inverse, t.output(shape, dtype));
      });
    }
  }
}

}  // namespace
}  // namespace meshgrad::test
