#include "meshgrad/kernels/internal/reduce.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/fixture.h"
#include "meshgrad/kernels/internal/copy.h"

namespace meshgrad::kernels::test {
namespace {

constexpr ReduceOp kOps[] = {ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kMin};

Shape kept(Shape shape, std::uint32_t dims) {
  for (int dim = 0; dim < shape.ndim(); ++dim) shape[dim] = (dims >> dim & 1) != 0 ? 1 : shape[dim];
  return shape;
}

// The result of each of kOps.
std::array<Values, 3> reduced(const DenseTensor& x, std::uint32_t dims) {
  const Shape shape = kept(x.shape(), dims);
  std::array results = {Values(shape.numel(), 0), Values(shape.numel(), -kInf), Values(shape.numel(), kInf)};
  const Values elements = values(x);
  for (std::int64_t i = 0; i < x.numel(); ++i) {
    const std::int64_t at = position_of(index_of(i, x.shape()), shape);
    results[0][at] += elements[i];
    results[1][at] = std::max(results[1][at], elements[i]);
    results[2][at] = std::min(results[2][at], elements[i]);
  }
  if (x.dtype() == DType::kBool) results[0] = results[1];
  return results;
}

TEST_P(Kernels, ReducesEverySetOfDims) {
  for (const DType dtype : kDTypes) {
    const DenseTensor x = random({3, 1, 2, 19}, dtype);
    for (std::uint32_t dims = 0; dims < 16; ++dims) {
      const auto expected = reduced(x, dims);
      for (const ReduceOp op : kOps) {
        const DenseTensor out = blank(kept(x.shape(), dims), op == ReduceOp::kSum ? wide(dtype) : dtype);
        reduce(op, x, dims, out);
        EXPECT_TRUE(near(out, expected[static_cast<int>(op)], 64)) << dtype << " dims " << dims;
      }
    }
  }
}

TEST_P(Kernels, ReducesInSeveralPasses) {
  const std::pair<Shape, std::uint32_t> cases[] = {
      {{9, 8197}, 2}, {{2, 301, 131}, 2}, {{7, 2100}, 1}, {{130, 3, 67}, 5}};
  for (const auto& [shape, dims] : cases) {
    const DenseTensor x = random(shape, DType::kBFloat16);
    const DenseTensor floats = tensor(shape, DType::kFloat32, values(x));
    const auto expected = reduced(x, dims);
    for (const DenseTensor& input : {x, floats}) {
      for (const ReduceOp op : kOps) {
        const DenseTensor out = blank(kept(shape, dims), op == ReduceOp::kSum ? DType::kFloat32 : input.dtype());
        reduce(op, input, dims, out);
        EXPECT_TRUE(near(out, expected[static_cast<int>(op)], 16, 100)) << input;
      }
    }
  }
}

TEST_P(Kernels, ReducingNothingGivesTheIdentity) {
  const std::pair<DType, Values> cases[] = {{DType::kFloat32, {0, -kInf, kInf}},
                                            {DType::kFloat16, {0, -kInf, kInf}},
                                            {DType::kInt32, {0, INT32_MIN, INT32_MAX}},
                                            {DType::kBool, {0, 0, 1}}};
  for (const auto& [dtype, identities] : cases) {
    for (const ReduceOp op : kOps) {
      const DenseTensor out = blank({2}, dtype);
      reduce(op, blank({2, 0}, dtype), 2, out);
      EXPECT_TRUE(equals(out, Values(2, identities[static_cast<int>(op)])));
    }
  }
}

TEST_P(Kernels, ReductionsKeepANanWhereverItIs) {
  constexpr std::int64_t kSide = 83;
  Values diagonal(kSide * kSide, 1);
  for (std::int64_t i = 0; i < kSide; ++i) diagonal[i * kSide + i] = kNan;
  for (const DType dtype : kFloats) {
    const DenseTensor x = tensor({kSide, kSide}, dtype, diagonal);
    for (const ReduceOp op : kOps) {
      for (const std::uint32_t dims : {1, 2}) {
        const DenseTensor out = blank({kSide}, dtype);
        reduce(op, x, dims, out);
        EXPECT_TRUE(equals(out, Values(kSide, kNan)));
      }
    }
  }
}

TEST_P(Kernels, LongSumsStayAccurate) {
  constexpr std::int64_t kLength = 1 << 22;
  for (const std::int64_t columns : {1, 2}) {
    const DenseTensor x = blank({kLength, columns}, DType::kFloat32);
    const DenseTensor out = blank({columns}, DType::kFloat32);
    fill(0.1F, x);
    reduce(ReduceOp::kSum, x, 1, out);
    EXPECT_TRUE(near(out, Values(columns, kLength * double{0.1F}), 64));
  }
}

TEST_P(Kernels, RunningSums) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16, DType::kInt64}) {
    for (const Shape& shape : {Shape{2, 5, 67}, Shape{2, 0, 3}}) {
      const DenseTensor x = random(shape, dtype);
      for (int dim = 0; dim < 3; ++dim) {
        for (const bool reverse : {false, true}) {
          Values expected = values(x);
          const std::int64_t stride = shape.numel(dim + 1, 3);
          for (std::int64_t step = 0; step < x.numel(); ++step) {
            const std::int64_t i = reverse ? x.numel() - 1 - step : step;
            if (step / stride % shape[dim] > 0) expected[i] += expected[reverse ? i + stride : i - stride];
          }
          const DenseTensor out = blank(shape, dtype);
          cumsum(x, dim, reverse, out);
          EXPECT_TRUE(near(out, expected));
        }
      }
    }
  }
}

TEST_P(Kernels, TopIndicesPutTheLowerOfEqualsFirst) {
  for (const DType dtype : kDTypes) {
    const DenseTensor x = random({2, 41, 3}, dtype, -5, 5);
    const Values elements = values(x);
    for (const std::int64_t wanted : {0, 1, 5, 41}) {
      for (const bool largest : {false, true}) {
        Values expected(2 * wanted * 3);
        for (int line = 0; line < 6; ++line) {
          std::vector<int> order(41);
          std::iota(order.begin(), order.end(), 0);
          std::ranges::stable_sort(
              order, {}, [&](int i) { return (largest ? -1 : 1) * elements[(line / 3 * 41 + i) * 3 + line % 3]; });
          for (int i = 0; i < wanted; ++i) expected[(line / 3 * wanted + i) * 3 + line % 3] = order[i];
        }
        const DenseTensor out = blank({2, wanted, 3}, DType::kInt64);
        top_indices(x, 1, largest, out);
        EXPECT_TRUE(equals(out, expected)) << dtype;
      }
    }
  }
  const DenseTensor special = tensor({6}, DType::kFloat32, {-0.0, kInf, kNan, 0, -kInf, -kNan});
  const DenseTensor out = blank({6}, DType::kInt64);
  top_indices(special, 0, true, out);
  EXPECT_TRUE(equals(out, {2, 5, 1, 0, 3, 4}));
  top_indices(special, 0, false, out);
  EXPECT_TRUE(equals(out, {4, 0, 3, 1, 2, 5}));
}

}  // namespace
}  // namespace meshgrad::kernels::test
