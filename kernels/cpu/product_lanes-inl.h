// What the vector code of all matrix products shares.
#include "meshgrad/kernels/cpu/lanes-inl.h"
#include "meshgrad/runtime/half.h"

#if defined(MESHGRAD_KERNELS_CPU_PRODUCT_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHGRAD_KERNELS_CPU_PRODUCT_LANES_INL_H
#undef MESHGRAD_KERNELS_CPU_PRODUCT_LANES_INL_H
#else
#define MESHGRAD_KERNELS_CPU_PRODUCT_LANES_INL_H
#endif

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {

// A tile keeps six rows of this many vectors in registers, beside a row and an element of its operands.
inline constexpr int kTileVectors = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 4 : 2;

// sum + a b. With kPairs, each lane of a and b is two bfloat16, and both of their products are added. That is one
// instruction, vdpbf16ps, on a Zen 4. Other targets get the same result more slowly, which lets them run its tests.
template <bool kPairs, class V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
  if constexpr (kPairs) {
    const hn::DFromV<V> d;
    const hn::Repartition<hwy::bfloat16_t, decltype(d)> halves;
    V odd = hn::Zero(d);
    const V even = hn::ReorderWidenMulAccumulate(d, hn::BitCast(halves, a), hn::BitCast(halves, b), sum, odd);
    return hn::RearrangeToOddPlusEven(even, odd);
  } else {
    return hn::MulAdd(a, b, sum);
  }
}

// One element of float, BFloat16 or Float16 for each lane of a vector of floats.
template <class D, class Element>
HWY_INLINE hn::Vec<D> load_widened(D d, const Element* from) {
  if constexpr (std::is_same_v<Element, float>) {
    return hn::LoadU(d, from);
  } else if constexpr (std::is_same_v<Element, BFloat16>) {
    return hn::PromoteTo(d,
                         hn::LoadU(hn::Rebind<hwy::bfloat16_t, D>(), reinterpret_cast<const hwy::bfloat16_t*>(from)));
  } else if constexpr (HWY_TARGET <= HWY_AVX2 || HWY_ARCH_ARM_A64) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(from)));
  } else {
    // Where the CPU cannot convert float16, Highway's stand-in loses infinity and NaN.
    float lanes[hn::MaxLanes(D())];
    for (float& lane : lanes) lane = *from++;
    return hn::LoadU(d, lanes);
  }
}

}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
