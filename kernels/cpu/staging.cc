#include "meshgrad/kernels/cpu/staging.h"

#include <algorithm>

#include "meshgrad/kernels/internal/copy.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/staging.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class Half>
using Lane = std::conditional_t<std::is_same_v<Half, Float16>, hwy::float16_t, hwy::bfloat16_t>;

// Where the CPU cannot convert float16, Highway's stand-in loses infinity and NaN.
template <class Half>
constexpr bool kVectorized = std::is_same_v<Half, BFloat16> || HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64;

// Kernels convert a run, compute on it and go on to the next, so that one is prefetched to arrive meanwhile. Short runs
// are rows of a tile, which what follows them in memory has nothing to do with.
HWY_INLINE std::int64_t distance_ahead(std::int64_t count) { return count < 256 ? 0 : std::min(count, kStagedRun); }

template <class Half>
void widen_run(const void* from, float* to, std::int64_t count) {
  const hn::Rebind<Lane<Half>, Tag<float>> halves;
  std::int64_t i = 0;
  for (; kVectorized<Half> && i + kLanes<float> <= count; i += kLanes<float>) {
    __builtin_prefetch(static_cast<const Half*>(from) + i + distance_ahead(count), 0, 2);
    const auto run = hn::LoadU(halves, static_cast<const Lane<Half>*>(from) + i);
    hn::StoreU(hn::PromoteTo(Tag<float>(), run), Tag<float>(), to + i);
  }
  for (; i < count; ++i) to[i] = static_cast<const Half*>(from)[i];
}

template <class Half>
void narrow_run(const float* from, void* to, std::int64_t count) {
  const hn::Rebind<Lane<Half>, Tag<float>> halves;
  std::int64_t i = 0;
  for (; kVectorized<Half> && i + kLanes<float> <= count; i += kLanes<float>) {
    __builtin_prefetch(static_cast<Half*>(to) + i + distance_ahead(count), 0, 2);
    hn::StoreU(hn::DemoteTo(halves, hn::LoadU(Tag<float>(), from + i)), halves, static_cast<Lane<Half>*>(to) + i);
  }
  for (; i < count; ++i) static_cast<Half*>(to)[i] = Half(from[i]);
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

void widen(DType dtype, const void* from, float* to, std::int64_t count) {
  if (dtype == DType::kFloat16) return MESHGRAD_BEST(widen_run<Float16>)(from, to, count);
  MESHGRAD_BEST(widen_run<BFloat16>)(from, to, count);
}

void narrow(const float* from, DType dtype, void* to, std::int64_t count) {
  if (dtype == DType::kFloat16) return MESHGRAD_BEST(narrow_run<Float16>)(from, to, count);
  MESHGRAD_BEST(narrow_run<BFloat16>)(from, to, count);
}

DenseTensor widened(const DenseTensor& tensor) {
  if (!is_narrow(tensor.dtype())) return tensor;
  DenseTensor wide = DenseTensor::empty(tensor.shape(), DType::kFloat32);
  cast(tensor, wide);
  return wide;
}

}  // namespace meshgrad::kernels::cpu
#endif
