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

// Long enough for many rounds through shared memory, and a multiple of nothing.
constexpr std::int64_t kLong = 100'003;

DenseTensor counting(std::int64_t count, std::int64_t first, std::int64_t step = 1) {
  DenseTensor tensor = DenseTensor::empty({count}, DType::kInt64);
  for (std::int64_t i = 0; i < count; ++i) tensor.data<std::int64_t>()[i] = first + i * step;
  return tensor;
}

bool same(const DenseTensor& a, const DenseTensor& b) {
  return std::equal(a.data<std::int64_t>(), a.data<std::int64_t>() + a.numel(), b.data<std::int64_t>(),
                    b.data<std::int64_t>() + b.numel());
}

TEST_P(Collectives, LongBuffersAreReducedInPlaceAndOut) {
  for (const std::int64_t count : {std::int64_t{0}, std::int64_t{5000}, std::int64_t{16384}, kLong}) {
    const DenseTensor x = counting(count, me);
    const DenseTensor least = counting(count, -1);
    done(world.all_reduce(x, least, ReduceOp::kMin, GetParam()));
    done(world.all_reduce(x, x, ReduceOp::kSum, GetParam()));
    EXPECT_TRUE(same(least, counting(count, 0)));
    EXPECT_TRUE(same(x, counting(count, ranks * (ranks - 1) / 2, ranks)));
  }
}

TEST_P(Collectives, LongUnevenPartsAreGatheredAndScattered) {
  std::vector<std::int64_t> counts = uneven();
  for (std::int64_t& count : counts) count *= kLong;
  const std::int64_t first = kLong * me * (me - 1) / 2;
  const DenseTensor all = counting(kLong * ranks * (ranks - 1) / 2, -1, 0);
  done(world.all_gather(counting(counts[me], first), all, counts, GetParam()));
  EXPECT_TRUE(same(all, counting(all.numel(), 0)));
  const DenseTensor mine = counting(counts[me], -1, 0);
  done(world.reduce_scatter(all, mine, counts, ReduceOp::kSum, GetParam()));
  EXPECT_TRUE(same(mine, counting(counts[me], first * ranks, ranks)));
}

TEST_P(Collectives, AnAllToAllGoesOnWhileAnyRankHasMoreToSend) {
  // Member i sends i * kLong elements to each, so the first sends nothing.
  std::vector<std::int64_t> received = uneven();
  for (std::int64_t& count : received) count *= kLong;
  const DenseTensor out = counting(kLong * ranks * (ranks - 1) / 2, -1, 0);
  done(world.all_to_all(counting(kLong * me * ranks, me), std::vector(ranks, kLong * me), out, received,
                        kLong * ranks * ranks, GetParam()));
  for (std::int64_t sender = 0, first = 0; sender < ranks; first += received[sender++]) {
    EXPECT_TRUE(same(out.view({received[sender]}, first), counting(received[sender], sender + me * received[sender])));
  }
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
