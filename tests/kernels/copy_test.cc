// Copies, conversions and lookups.
#include "meshgrad/kernels/internal/copy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/fixture.h"
#include "meshgrad/kernels/internal/indexing.h"
#include "support/errors.h"

namespace meshgrad::kernels::test {
namespace {

struct CopyCase {
  Shape shape;
  Shape from;
  Shape to;
};

std::int64_t offset(const Shape& index, const Shape& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

TEST_P(Kernels, StridedCopiesWriteOnlyTheirElements) {
  const CopyCase cases[] = {{{}, {}, {}},
                            {{3, 0}, {1, 1}, {1, 1}},
                            {{4, 1, 9}, {9, 5, 1}, {9, 7, 1}},
                            {{5, 7}, {11, 1}, {9, 1}},
                            {{5, 7}, {0, 1}, {7, 1}},
                            {{5, 7}, {1, 0}, {7, 1}},
                            {{5, 7}, {21, 3}, {2, 10}},
                            {{3, 5}, {1, 3}, {5, 1}},
                            {{2, 5, 7, 24}, {840, 7, 1, 35}, {900, 168, 24, 1}},
                            {{2, 13, 3, 9}, {351, 27, 9, 1}, {13, 1, 26, 78}}};
  for (const DType dtype : {DType::kUInt8, DType::kBFloat16, DType::kFloat32, DType::kInt64}) {
    for (const CopyCase& c : cases) {
      const DenseTensor from = random({2000}, dtype, 0, 200);
      const DenseTensor to = random({2000}, dtype, 0, 200);
      const Values source = values(from);
      Values expected = values(to);
      for (std::int64_t i = 0; i < c.shape.numel(); ++i) {
        expected[3 + offset(index_of(i, c.shape), c.to)] = source[1 + offset(index_of(i, c.shape), c.from)];
      }
      const StridedCopy copy{c.shape, {from, 1, c.from}, {to, 3, c.to}};
      copy_strided({&copy, 1});
      EXPECT_TRUE(equals(to, expected)) << c.shape;
    }
  }
}

TEST_P(Kernels, LargeCopiesConcatenateAMatrixAndItsTranspose) {
  constexpr std::int64_t kSide = 301;
  const DenseTensor from = random({kSide, kSide}, DType::kFloat32);
  const DenseTensor to = blank({kSide, 2 * kSide}, DType::kFloat32);
  const StridedCopy copies[] = {{from.shape(), {from, 0, {kSide, 1}}, {to, 0, {2 * kSide, 1}}},
                                {from.shape(), {from, 0, {1, kSide}}, {to, kSide, {2 * kSide, 1}}}};
  copy_strided(copies);
  const Values source = values(from);
  Values expected(to.numel());
  for (std::int64_t i = 0; i < from.numel(); ++i) {
    expected[i / kSide * 2 * kSide + i % kSide] = expected[i % kSide * 2 * kSide + kSide + i / kSide] = source[i];
  }
  EXPECT_TRUE(equals(to, expected));
}

TEST_P(Kernels, FillAndIota) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t count : {0, 37, 70001}) {
      const DenseTensor out = blank({count}, dtype);
      for (const int value : {0, 1}) {
        fill(value, out);
        EXPECT_TRUE(equals(out, Values(count, value)));
      }
    }
    const DenseTensor steps = blank({3}, dtype);
    iota(9, -2, 1, steps);
    EXPECT_TRUE(equals(steps, dtype == DType::kBool ? Values{1, 1, 1} : Values{7, 5, 3}));
  }
  const DenseTensor large = blank({1}, DType::kInt64);
  iota(INT64_MAX - 3, 1, 2, large);
  EXPECT_EQ(*large.data<std::int64_t>(), INT64_MAX - 1);
  const DenseTensor zero = blank({1}, DType::kFloat32);
  fill(-0.0, zero);
  EXPECT_TRUE(std::signbit(*zero.data<float>()));
}

TEST_P(Kernels, CastsBetweenAllDTypes) {
  for (const DType from : kDTypes) {
    for (const DType to : kDTypes) {
      const DenseTensor x = random({2100}, from, 0, 100);
      const DenseTensor out = blank({2100}, to);
      cast(x, out);
      EXPECT_TRUE(equals(out, values(tensor(x.shape(), to, values(x))))) << "from " << from;
    }
  }
  const DenseTensor extremes = tensor({5}, DType::kFloat32, {kNan, kInf, -1e30, -2.9, 0});
  const DenseTensor integers = blank({5}, DType::kInt64);
  const DenseTensor bools = blank({5}, DType::kBool);
  cast(extremes, integers);
  cast(extremes, bools);
  EXPECT_TRUE(equals(integers, {0, 0x1p63, -0x1p63, -2, 0}));
  EXPECT_TRUE(equals(bools, {1, 1, 1, 1, 0}));
}

TEST_P(Kernels, SixteenBitCastsRoundAsTheScalarTypesDo) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const DenseTensor all = blank({1 << 16}, dtype);
    std::iota(static_cast<std::uint16_t*>(all.raw_data()), static_cast<std::uint16_t*>(all.raw_data()) + all.numel(),
              0);
    const DenseTensor floats = blank(all.shape(), DType::kFloat32);
    cast(all, floats);
    const Values exact = values(all);
    ASSERT_TRUE(equals(floats, exact));
    for (const double fraction : {0.0, 0.499, 0.5, 0.501}) {
      Values between = exact;
      for (std::size_t i = 0; i + 1 < exact.size(); ++i) {
        const double gap = std::isfinite(exact[i + 1]) ? exact[i + 1] - exact[i] : exact[i] - exact[i - 1];
        if (std::isfinite(exact[i])) between[i] += fraction * gap;
      }
      cast(tensor(all.shape(), DType::kFloat32, between), all);
      EXPECT_TRUE(equals(all, values(tensor(all.shape(), dtype, between)))) << fraction;
    }
  }
}

struct LookupCase {
  std::int64_t outer, held, inner, count, first, total;
};

constexpr LookupCase kLookups[] = {{1, 5, 7, 9, 0, 5}, {3, 4, 1, 11, 2, 9}, {2, 0, 3, 4, 3, 3},
                                   {2, 3, 5, 0, 0, 3}, {2, 3, 0, 2, 0, 3},  {3, 21, 131, 180, 5, 30}};

// Checks a lookup and its adjoint. `ids` has one id for each row, or for each element.
class Lookups {
 public:
  Lookups(const LookupCase& c, const DenseTensor& ids) {
    const Values id = values(ids);
    for (std::int64_t i = 0; i < c.outer * c.count * c.inner; ++i) {
      const auto row = static_cast<std::int64_t>(id[ids.ndim() == 1 ? i / c.inner % c.count : i]) - c.first;
      sources_.push_back(row < 0 || row >= c.held ? -1
                                                  : (i / c.inner / c.count * c.held + row) * c.inner + i % c.inner);
    }
  }
  Values taken(const Values& table) const {
    Values result(sources_.size());
    for (std::size_t i = 0; i < result.size(); ++i) result[i] = sources_[i] < 0 ? 0 : table[sources_[i]];
    return result;
  }
  Values summed(const Values& rows, std::int64_t size) const {
    Values result(size);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (sources_[i] >= 0) result[sources_[i]] += rows[i];
    }
    return result;
  }

 private:
  std::vector<std::int64_t> sources_;
};

TEST_P(Kernels, LookupsAndTheirAdjoints) {
  for (const LookupCase& c : kLookups) {
    for (const bool by_row : {true, false}) {
      const Shape shape{c.outer, c.count, c.inner};
      const DenseTensor index = ids(by_row ? Shape{c.count} : shape, c.total);
      const Lookups expected(c, index);
      for (const DType dtype : kDTypes) {
        if (c.count > 100 && dtype != DType::kFloat32) continue;
        const DenseTensor table = random({c.outer, c.held, c.inner}, dtype);
        const DenseTensor rows = blank(shape, dtype);
        (by_row ? take_rows : gather)(table, 1, index, {c.first, c.total}, rows);
        EXPECT_TRUE(equals(rows, expected.taken(values(table))));
        if (!is_floating_point(dtype)) continue;
        const DenseTensor terms = random(shape, dtype);
        Values sums = expected.summed(values(terms), table.numel());
        std::ranges::transform(sums, values(table), sums.begin(), std::plus());
        (by_row ? put_rows : scatter_add)(terms, 1, index, {c.first, c.total}, table);
        EXPECT_TRUE(near(table, sums, 64));
      }
    }
  }
}

TEST_P(Kernels, LookupsRejectIdsOutsideTheWholeTableEvenIfTheShardIsEmpty) {
  const IdRange range{4, 4, "lookup: ids"};
  const DenseTensor table = blank({0}, DType::kFloat32);
  const DenseTensor rows = random({2}, DType::kFloat32);
  for (const int id : {-1, 4}) {
    const DenseTensor index = tensor({2}, DType::kInt64, {0, 1.0 * id});
    const std::string message = "lookup: ids holds " + std::to_string(id) + ", which is outside [0, 4)";
    EXPECT_ERROR(take_rows(table, 0, index, range, rows), message);
    EXPECT_ERROR(gather(table, 0, index, range, rows), message);
    EXPECT_ERROR(put_rows(rows, 0, index, range, table), message);
    EXPECT_ERROR(scatter_add(rows, 0, index, range, table), message);
  }
}

}  // namespace
}  // namespace meshgrad::kernels::test
