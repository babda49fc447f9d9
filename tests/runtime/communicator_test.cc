#include "meshgrad/runtime/internal/communicator.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

namespace meshgrad::internal {
namespace {

template <class T>
DenseTensor filled(std::int64_t count, float value) {
  DenseTensor tensor = DenseTensor::empty({count}, dtype_of<T>());
  std::fill_n(tensor.data<T>(), count, T(value));
  return tensor;
}

class Collectives : public testing::TestWithParam<Mode> {
 protected:
  static void done(Pending pending) { finish(pending); }
  // Member i has i elements, so the first has none.
  std::vector<std::int64_t> uneven() const {
    std::vector<std::int64_t> counts(ranks);
    std::iota(counts.begin(), counts.end(), 0);
    return counts;
  }

  Communicator& world = Communicator::world();
  const int ranks = world.size();
  const int me = world.index();
};

TEST_P(Collectives, SixteenBitSumsAreCarriedInFloat32) {
  // Adding 1 to 256 in bfloat16 would change nothing.
  const DenseTensor x = filled<BFloat16>(2, me == 1 ? 256 : 1);
  done(world.all_reduce(x, x, ReduceOp::kSum, GetParam()));
  EXPECT_EQ(x.data<BFloat16>()[1], BFloat16(ranks == 1 ? 1.0F : 255.0F + ranks));
}

TEST_P(Collectives, MaxKeepsANanFromAnyRank) {
  for (int holder = 0; holder < ranks; ++holder) {
    const DenseTensor x = filled<float>(1, me == holder ? NAN : 1);
    done(world.all_reduce(x, x, ReduceOp::kMax, GetParam()));
    EXPECT_TRUE(std::isnan(*x.data<float>()));
  }
}

TEST_P(Collectives, UnevenPartsAreGatheredAndScattered) {
  const DenseTensor all = filled<int>(ranks * (ranks - 1) / 2, -1);
  done(world.all_gather(filled<int>(me, me), all, uneven(), GetParam()));
  const DenseTensor mine = filled<int>(me, -1);
  done(world.reduce_scatter(all, mine, uneven(), ReduceOp::kSum, GetParam()));
  EXPECT_EQ(std::vector(mine.data<int>(), mine.data<int>() + me), std::vector(me, me * ranks));
}

TEST_P(Collectives, ARingExchangeDoesNotDeadlock) {
  if (ranks == 1) GTEST_SKIP();
  const int previous = (me + ranks - 1) % ranks;
  const Transfer send{(me + 1) % ranks, filled<double>(1 << 16, me)};
  const Transfer receive{previous, filled<double>(1 << 16, -1)};
  done(world.exchange({&send, 1}, {&receive, 1}, GetParam()));
  EXPECT_EQ(receive.tensor.data<double>()[65535], previous);
}

INSTANTIATE_TEST_SUITE_P(Modes, Collectives, testing::Values(Mode::kBlocking, Mode::kAsync));

}  // namespace
}  // namespace meshgrad::internal
