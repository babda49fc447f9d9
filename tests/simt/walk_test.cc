// Index arithmetic at sizes that no test could allocate.
#include "meshgrad/kernels/cuda/walk.cuh"

#include <gtest/gtest.h>

namespace meshgrad::cuda {
namespace {

constexpr int64_t k2To31 = int64_t{1} << 31;

TEST(Walk, DivisorAgreesWithDivision) {
  const int64_t numbers[] = {
      1, 2, 3, 7, 768, 50257, k2To31 - 1, k2To31, 2 * k2To31 + 1, 6364136223846793005, INT64_MAX - 1};
  for (const int64_t by : numbers) {
    for (const int64_t near : numbers) {
      for (const int64_t n : {near - 1, near, near + 1}) {
        const Divisor::Result result = Divisor(by).divide(n);
        EXPECT_EQ(result.quotient, n / by) << n << " / " << by;
        EXPECT_EQ(result.remainder, n % by) << n << " % " << by;
      }
    }
  }
}

TEST(Walk, PlacesTheLastPieceOfAHugeBroadcast) {
  constexpr int64_t kRows = 2 * k2To31 + 5;
  constexpr int64_t kLength = 1001;
  Dims<2> dims;
  dims.push({3, {kRows * kLength, 0}});
  dims.push({kRows, {kLength, kLength}});
  dims.push({1, {0, 0}});
  dims.push({kLength, {1, 1}});
  const Runs<2, 8> runs(dims);
  ASSERT_EQ(runs.run.size, kRows * kLength);
  const auto last = runs.place(runs.items - 1);
  EXPECT_EQ(last.offsets[0], 2 * kRows * kLength);
  EXPECT_EQ(last.offsets[1], 0);
  EXPECT_EQ(last.dense + last.piece.first + std::popcount(last.piece.present), 3 * kRows * kLength);
}

}  // namespace
}  // namespace meshgrad::cuda
