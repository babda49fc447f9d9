#include "meshgrad/kernels/internal/reduce.h"

#include <cmath>

#include "cuda_kernels/twins.h"
#include "meshgrad/kernels/internal/indexing.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

int64_t outputs_of(const Shape& shape, unsigned dims) {
  int64_t count = 1;
  for (int d = 0; d < shape.ndim(); ++d) count *= ((dims >> d) & 1U) != 0 ? 1 : shape[d];
  return count;
}

TEST(Reduce, EveryLayout) {
  const std::pair<Shape, unsigned> cases[] = {{{}, 0},
                                              {{7, 5}, 0},
                                              {{0, 3}, 1},
                                              {{0, 3}, 2},
                                              {{13, 37}, 2},
                                              {{301, 3}, 2},
                                              {{37, 21}, 1},
                                              {{3, 1201}, 1},
                                              {{5, 3, 19}, 0b101},
                                              {{3, 5, 2, 11}, 0b0101},
                                              {{2, 7, 3, 9}, 0b1010}};
  for (const DType dtype : kAllDTypes) {
    for (const auto& [shape, dims] : cases) {
      expect_twins(text(dtype, shape, " dims ", dims), {128}, [&](Tensors& t) {
        std::vector<double> values = t.draw(shape.numel(), dtype == DType::kBool ? -0.3 : -9, 9);
        if (is_floating_point(dtype) && values.size() > 40) values[40] = kNan;
        const DenseTensor x = t.of(values, shape, dtype);
        for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kMin}) {
          kernels::reduce(op, x, dims, t.output({outputs_of(shape, dims)}, dtype));
        }
      });
    }
  }
}

TEST(Reduce, LongReductionsTakeSeveralPasses) {
  const std::pair<Shape, unsigned> cases[] = {{{2, 35001}, 2}, {{9001, 3}, 1}, {{300, 131}, 1}};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32, DType::kInt64}) {
    for (const auto& [shape, dims] : cases) {
      expect_twins(text(dtype, shape), {}, [&](Tensors& t) {
        const DenseTensor x = t.random(shape, dtype, -99, -1);
        kernels::reduce(ReduceOp::kSum, x, dims, t.output({outputs_of(shape, dims)}, wide(dtype)));
        kernels::reduce(ReduceOp::kMax, x, dims, t.output({outputs_of(shape, dims)}, dtype));
      });
    }
  }
}

TEST(Reduce, Cumsum) {
  const std::pair<Shape, int> cases[] = {{{0, 4}, 1}, {{531, 3}, 1}, {{3, 2311}, 1}, {{2, 45, 3}, 1}, {{40, 33}, 0}};
  for (const DType dtype : {DType::kInt64, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    for (const auto& [shape, dim] : cases) {
      expect_twins(text(dtype, shape), {64}, [&](Tensors& t) {
        const DenseTensor x = t.random(shape, dtype);
        for (const bool reverse : {false, true}) kernels::cumsum(x, dim, reverse, t.output(shape, dtype));
      });
    }
  }
}

TEST(Reduce, TopIndicesBreakTiesByIndex) {
  const std::pair<Shape, int64_t> cases[] = {{{0, 4}, 2},   {{3, 5}, 0},      {{9, 37}, 1},   {{2, 9, 2}, 8},
                                             {{1, 701}, 3}, {{2, 45, 2}, 45}, {{1, 2100}, 50}};
  for (const DType dtype : kAllDTypes) {
    for (const auto& [shape, wanted] : cases) {
      if (shape[1] > 1000 && dtype != DType::kFloat32) continue;
      expect_twins(text(dtype, shape, " top ", wanted), kExact, [&](Tensors& t) {
        std::vector<double> values = t.draw(shape.numel(), -20, 20);
        for (double& value : values) value = std::round(value);
        if (is_floating_point(dtype) && values.size() > 20) {
          std::ranges::copy(std::vector{0.0, kInfinity, -0.0, kNan, -kInfinity, -kNan, 0.0}, values.begin());
        }
        const DenseTensor x = t.of(values, shape, dtype);
        for (const bool largest : {false, true}) {
          kernels::top_indices(x, 1, largest, t.output(shape.with(1, wanted), DType::kInt64));
        }
      });
    }
  }
}

// The shard holds ids from 3 on, of 20.
constexpr kernels::IdRange kRange{3, 20, "lookup: ids"};

struct Lookups {
  Shape table;
  int64_t ids;
};
const Lookups kLookups[] = {{{1, 11, 37}, 131}, {{3, 17, 8}, 5}, {{2, 9, 1}, 70},
                            {{2, 0, 5}, 4},     {{2, 5, 0}, 4},  {{1, 5, 3}, 0}};

TEST(Indexing, LookupsAndTheirAdjoints) {
  for (const DType dtype : kAllDTypes) {
    for (const auto& [table, count] : kLookups) {
      const Shape rows = table.with(1, count);
      expect_twins(text(dtype, table, " by ", count), {}, [&](Tensors& t) {
        const DenseTensor ids = t.ids({count}, kRange.total);
        const DenseTensor index = t.ids(rows.with(2, std::min<int64_t>(rows[2], 3)), kRange.total);
        const Shape indexed = index.shape().with(1, table[1]);
        kernels::take_rows(t.random(table, dtype, -99, 99), 1, ids, kRange, t.output(rows, dtype));
        kernels::gather(t.random(indexed, dtype, -99, 99), 1, index, kRange, t.output(index.shape(), dtype));
        if (!is_floating_point(dtype)) return;
        kernels::put_rows(t.random(rows, dtype), 1, ids, kRange, t.result(t.random(table, dtype)));
        kernels::scatter_add(t.random(index.shape(), dtype), 1, index, kRange, t.result(t.random(indexed, dtype)));
      });
    }
  }
}

TEST(Indexing, ManyIdsOfWhichOneIsCommon) {
  expect_twins("padding", {64}, [](Tensors& t) {
    constexpr int64_t kIds = 4500;
    std::vector<double> ids = t.draw(kIds, -2000, 2000);
    for (double& id : ids) id = std::max(id, 7.0);
    kernels::put_rows(t.random({kIds, 5}, DType::kFloat32), 0, t.of(ids, {kIds}, DType::kInt64), {0, 2000, "ids"},
                      t.result(t.random({2000, 5}, DType::kFloat32)));
  });
}

TEST(Indexing, ABadIdIsThrownByTheNextHostRead) {
  Tensors t(Device::kCuda, 0);
  const DenseTensor probe = t.random({1}, DType::kFloat32);
  for (const int64_t bad : {int64_t{-1}, kRange.total, int64_t{1} << 40}) {
    const std::string message = text("lookup: ids holds ", bad, ", which is outside [0, 20)");
    const DenseTensor ids = t.of({4, static_cast<double>(bad), 19}, {3}, DType::kInt64);
    for (const int64_t held : {0, 5}) {
      const DenseTensor table = t.random({held}, DType::kFloat32);
      const DenseTensor rows = t.random({3}, DType::kFloat32);
      EXPECT_ERROR((kernels::take_rows(table, 0, ids, kRange, rows), values_of(probe)), message);
      EXPECT_ERROR((kernels::put_rows(rows, 0, ids, kRange, table), values_of(probe)), message);
      EXPECT_ERROR((kernels::gather(table, 0, ids, kRange, rows), values_of(probe)), message);
      EXPECT_ERROR((kernels::scatter_add(rows, 0, ids, kRange, table), values_of(probe)), message);
    }
    const DenseTensor no_columns = t.random({5, 0}, DType::kFloat32);
    EXPECT_ERROR((kernels::take_rows(no_columns, 0, ids, kRange, no_columns.view({3, 0})), values_of(probe)), message);
  }
  EXPECT_NO_THROW(values_of(probe));
}

}  // namespace
}  // namespace meshgrad::test
