// Words are made in whole vectors from the start of a Philox block, and results are cut out afterwards. Every element
// therefore goes through the same instructions wherever its run starts and ends.
#include "meshgrad/kernels/cpu/random_runs.h"

#include <algorithm>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/random_runs.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

// Highway's headers must follow the choice of targets.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr Tag<std::uint32_t> kWords;
constexpr Tag<std::uint64_t> kPairs;
constexpr Tag<float> kFloats;

// A run, and the whole vectors around it.
constexpr std::int64_t kCapacity = kRandomRun + 8 * kLanes<float>;

// One block for each 64-bit lane. Each word of the counter sits in the low half of a lane, where the multiplier takes
// it from, and the high half holds whatever is left there.
HWY_INLINE void store_blocks(RandomKey key, std::uint64_t block, std::uint32_t* words) {
  using Pairs = Vec<std::uint64_t>;
  const auto low = [](Pairs v) MESHGRAD_VECTOR_BODY { return hn::BitCast(kWords, v); };
  Pairs c0 = hn::Add(hn::Iota(kPairs, 0), splat(block));
  Pairs c1 = hn::ShiftRight<32>(c0);
  Pairs c2 = splat(key.draw);
  Pairs c3 = splat(key.draw >> 32);
#pragma GCC unroll 10
  for (std::uint64_t round = 0; round < kPhiloxRounds; ++round) {
    const Pairs p0 = hn::MulEven(low(c0), splat(kPhiloxMultiplier0));
    const Pairs p1 = hn::MulEven(low(c2), splat(kPhiloxMultiplier1));
    c0 = hn::Xor3(hn::ShiftRight<32>(p1), c1, splat(key.seed + round * kPhiloxKeyStep0));
    c2 = hn::Xor3(hn::ShiftRight<32>(p0), c3, splat((key.seed >> 32) + round * kPhiloxKeyStep1));
    c1 = p1;
    c3 = p0;
  }
  const Pairs front = hn::BitCast(kPairs, hn::OddEven(low(hn::ShiftLeft<32>(c1)), low(c0)));
  const Pairs back = hn::BitCast(kPairs, hn::OddEven(low(hn::ShiftLeft<32>(c3)), low(c2)));
  hn::StoreU(low(hn::InterleaveWholeLower(kPairs, front, back)), kWords, words);
  hn::StoreU(low(hn::InterleaveWholeUpper(kPairs, front, back)), kWords, words + kLanes<std::uint32_t>);
}

// Fills `words` from the block of element `first` to a vector past the run, and returns that element's word.
HWY_NOINLINE const std::uint32_t* make_words(RandomKey key, std::uint64_t first, std::int64_t count,
                                             std::uint32_t* words) {
  const auto skipped = static_cast<std::int64_t>(first % 4);
  const std::int64_t end = skipped + (count + kLanes<float> - 1) / kLanes<float> * kLanes<float>;
  for (std::int64_t i = 0; i < end; i += 4 * kLanes<std::uint64_t>) store_blocks(key, first / 4 + i / 4, words + i);
  return words + skipped;
}

HWY_INLINE Vec<float> to_unit_interval(Vec<std::uint32_t> words, int bits = 24) {
  const auto top = hn::BitCast(Tag<std::int32_t>(), hn::ShiftRightSame(words, 32 - bits));
  return hn::Mul(hn::ConvertTo(kFloats, top), splat(1.0F / static_cast<float>(1 << bits)));
}

void make_uniform(RandomKey key, std::uint64_t first, std::int64_t count, int bits, float* out) {
  HWY_ALIGN std::uint32_t buffer[kCapacity];
  const std::uint32_t* words = make_words(key, first, count, buffer);
  for_each_vector<float>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    at.store(to_unit_interval(hn::LoadU(kWords, words + at.index), bits), out);
  });
}

void make_normal(RandomKey key, std::uint64_t first, std::int64_t count, float* out) {
  HWY_ALIGN std::uint32_t words[kCapacity];
  HWY_ALIGN float normals[kCapacity];
  const std::int64_t skipped = make_words(key, first, count, words) - words;
  for (std::int64_t i = 0; i < skipped + count; i += 2 * kLanes<float>) {
    Vec<std::uint32_t> u;
    Vec<std::uint32_t> v;
    hn::LoadInterleaved2(kWords, words + i, u, v);
    const Vec<float> radius =
        hn::Sqrt(hn::Mul(splat(-2.0F), hn::Log(kFloats, hn::Sub(splat(1.0F), to_unit_interval(u)))));
    Vec<float> sine;
    Vec<float> cosine;
    // Taking away the nearest whole turn is exact, and halves the rounding error of the angle.
    const Vec<float> turns = hn::Sub(to_unit_interval(v), hn::Round(to_unit_interval(v)));
    hn::SinCos(kFloats, hn::Mul(turns, splat(2 * std::numbers::pi_v<float>)), sine, cosine);
    hn::StoreInterleaved2(hn::Mul(radius, cosine), hn::Mul(radius, sine), kFloats, normals + i);
  }
  std::copy_n(normals + skipped, count, out);
}

template <class T>
void drop(RandomKey key, std::uint64_t first, std::int64_t count, double p, const T* x, T* out) {
  HWY_ALIGN std::uint32_t buffer[kCapacity];
  const std::uint32_t* words = make_words(key, first, count, buffer);
  const std::uint32_t threshold = dropout_threshold(p);
  const auto factor = static_cast<T>(1 / (1 - p));
  if constexpr (std::is_same_v<T, float>) {
    for_each_vector<float>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
      const auto dropped = hn::RebindMask(kFloats, hn::Lt(hn::LoadU(kWords, words + at.index), splat(threshold)));
      at.store(hn::IfThenZeroElse(dropped, hn::Mul(at.load(x), splat(factor))), out);
    });
  } else {
    for (std::int64_t i = 0; i < count; ++i) out[i] = words[i] < threshold ? 0 : x[i] * factor;
  }
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

void uniform_run(RandomKey key, std::uint64_t first, std::int64_t count, int bits, float* out) {
  MESHGRAD_BEST(make_uniform)(key, first, count, bits, out);
}

void normal_run(RandomKey key, std::uint64_t first, std::int64_t count, float* out) {
  MESHGRAD_BEST(make_normal)(key, first, count, out);
}

template <class T>
void dropout_run(RandomKey key, std::uint64_t first, std::int64_t count, double p, const T* x, T* out) {
  MESHGRAD_BEST_FOR(T, drop)(key, first, count, p, x, out);
}

template void dropout_run(RandomKey, std::uint64_t, std::int64_t, double, const float*, float*);
template void dropout_run(RandomKey, std::uint64_t, std::int64_t, double, const double*, double*);

}  // namespace meshgrad::kernels::cpu
#endif
