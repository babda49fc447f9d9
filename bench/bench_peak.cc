// The most that one core can multiply and add, as JSON lines of seconds for 10^9 operations. peak/float32 is a loop of
// fused multiply-adds in registers. peak/bfloat16 is the same loop of the CPU's bfloat16 dot products, if it has them.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>

#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench_peak.cc"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace bench::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Enough independent sums to cover the latency of either instruction.
constexpr int kSums = HWY_TARGET <= HWY_AVX3 ? 24 : 12;
constexpr std::int64_t kRounds = 1 << 20;

// Returns how many operations it did. The compiler cannot see through `cell`, so it leaves none out.
template <bool kPairs>
double multiply_and_add(volatile float* cell) {
  const hn::ScalableTag<float> d;
  const auto factor = hn::Set(d, *cell);
  [[maybe_unused]] const auto pairs = hn::BitCast(hn::Repartition<hwy::bfloat16_t, decltype(d)>(), factor);
  [[maybe_unused]] auto unused = hn::Zero(d);
  hn::Vec<decltype(d)> sums[kSums];
  for (auto& sum : sums) sum = hn::Set(d, *cell);
  for (std::int64_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (auto& sum : sums) {
      if constexpr (kPairs) {
        sum = hn::ReorderWidenMulAccumulate(d, pairs, pairs, sum, unused);
      } else {
        sum = hn::MulAdd(factor, factor, sum);
      }
    }
  }
#pragma GCC unroll 24
  for (const auto& sum : sums) *cell = hn::GetLane(sum);
  return static_cast<double>(hn::Lanes(d) * kSums * kRounds) * (kPairs ? 4 : 2);
}

// The fastest of many short runs, since other work on the machine can only slow one.
void print_peak(const char* dtype, double (*loop)(volatile float*)) {
  double best = 1e9;
  for (int run = 0; run < 50; ++run) {
    volatile float cell = 1;
    const auto start = std::chrono::steady_clock::now();
    const double operations = loop(&cell);
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / operations);
  }
  std::printf("{\"name\": \"peak/%s\", \"ranks\": 1, \"seconds\": %.6g}\n", dtype, best * 1e9);
}

void print_peaks() {
  print_peak("float32", multiply_and_add<false>);
  if (HWY_NATIVE_DOT_BF16) print_peak("bfloat16", multiply_and_add<HWY_NATIVE_DOT_BF16 != 0>);
}

}  // namespace
}  // namespace bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bench {
HWY_EXPORT(print_peaks);
}  // namespace bench

int main() {
  using namespace bench;  // NOLINT(google-build-using-namespace): Highway's macro takes no qualified name
  HWY_DYNAMIC_DISPATCH(print_peaks)();
}
#endif
