#include "cuda_on_host/simt.h"

#include <gtest/gtest.h>

#include <numeric>
#include <utility>
#include <vector>

namespace meshgrad::simt {
namespace {

constexpr int kThreads = 64;
constexpr Order kOrders[] = {Order::kForward, Order::kReverse};

TEST(Simt, RunsEveryThreadOnceInTheChosenOrder) {
  std::vector<unsigned> expected(std::size_t{3} * 2 * 2 * 7 * 5 * 2);
  std::iota(expected.begin(), expected.end(), 0);
  for (const Order order : kOrders) {
    std::vector<unsigned> seen;
    const auto kernel = [&] {
      const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      seen.push_back(((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x);
    };
    run("count", {3, 2, 2}, {7, 5, 2}, kernel, order);
    EXPECT_EQ(seen, order == Order::kForward ? expected : std::vector(expected.rbegin(), expected.rend()));
  }
}

TEST(Simt, ShufflesStayWithinEachWarp) {
  for (const Order order : kOrders) {
    std::vector<unsigned> sums(kThreads);
    std::vector<unsigned> lower(kThreads);
    const auto kernel = [&] {
      unsigned sum = threadIdx.x;
      for (int bits = 16; bits > 0; bits /= 2) sum += __shfl_xor_sync(~0U, sum, bits);
      const unsigned neighbour = __shfl_up_sync(~0U, threadIdx.x, 1);
      sums[threadIdx.x] = sum;
      lower[threadIdx.x] = neighbour;
    };
    run("shuffle", 2, kThreads, kernel, order);
    for (unsigned t = 0; t < kThreads; ++t) {
      EXPECT_EQ(sums[t], t < 32 ? 496U : 1520U);
      EXPECT_EQ(lower[t], t % 32 == 0 ? t : t - 1);
    }
  }
}

// In each of two rounds one thread publishes a number and all read it. Returns how many reads were wrong.
int wrong_reads(bool barrier_after_write, bool barrier_after_read, Order order) {
  static int next_number = 1;
  const int first = std::exchange(next_number, next_number + 2);
  int wrong = 0;
  const auto kernel = [&] {
    __shared__ int published;
    for (int number = first; number < first + 2; ++number) {
      if (threadIdx.x == 0) published = number;
      if (barrier_after_write) __syncthreads();
      wrong += published != number ? 1 : 0;
      if (barrier_after_read) __syncthreads();
    }
  };
  run("publish", 1, kThreads, kernel, order);
  return wrong;
}

TEST(Simt, AMissingBarrierGivesWrongResultsInOneOrder) {
  for (const Order order : kOrders) EXPECT_EQ(wrong_reads(true, true, order), 0);
  EXPECT_GT(wrong_reads(false, true, Order::kReverse), 0);
  EXPECT_GT(wrong_reads(true, false, Order::kForward), 0);
}

TEST(SimtDeathTest, CatchesAnOverflowOfGlobalMemory) {
  std::vector<float> memory(kThreads - 1);
  float* out = memory.data();
  EXPECT_DEATH(run("no bound", 1, kThreads, [&] { out[threadIdx.x] = 1; }), "heap-buffer-overflow");
}

void overflow_shared_memory() {
  __shared__ float tile[kThreads - 1];
  float* slots = tile;
  __syncthreads();
  slots[threadIdx.x] = 1;
}

TEST(SimtDeathTest, CatchesAnOverflowOfSharedMemory) {
  EXPECT_DEATH(run("small tile", 1, kThreads, overflow_shared_memory), "global-buffer-overflow");
}

TEST(SimtDeathTest, CatchesAMisalignedVector) {
  std::vector<float> memory(8);
  EXPECT_DEATH(run("vector", 1, 1, [&] { reinterpret_cast<float4*>(memory.data() + 1)->x = 1; }), "misaligned address");
}

void return_before_barrier() {
  if (threadIdx.x >= 40) return;
  __syncthreads();
}

void diverge_at_barriers() {
  if (threadIdx.x < 32) __syncthreads();
  if (threadIdx.x >= 32) __syncthreads();
}

void shuffle_in_half_a_warp() {
  if (threadIdx.x < 16) __shfl_xor_sync(~0U, 1, 1);
}

TEST(SimtDeathTest, CatchesThreadsThatMissABarrierOrAShuffle) {
  EXPECT_DEATH(run("early", 1, kThreads, return_before_barrier),
               "early: __syncthreads was not reached by the whole block");
  EXPECT_DEATH(run("split", 1, kThreads, diverge_at_barriers), "different __syncthreads");
  EXPECT_DEATH(run("half", 1, kThreads, shuffle_in_half_a_warp), "not reached by all 32 lanes");
}

TEST(SimtDeathTest, RefusesWhatAGpuWouldNotLaunch) {
  EXPECT_DEATH(run("empty", 0, 1, [] {}), "invalid launch");
  EXPECT_DEATH(run("wide", 1, 1025, [] {}), "invalid launch");
  EXPECT_DEATH(run("tall", {1, 65536}, 1, [] {}), "invalid launch");
}

}  // namespace
}  // namespace meshgrad::simt
