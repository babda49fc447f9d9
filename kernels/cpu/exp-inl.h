// The vector exponential. Highway's own does not keep NaN or overflow to infinity, and takes more instructions.
#include <cmath>

#include "meshgrad/kernels/cpu/lanes-inl.h"

#if defined(MESHGRAD_KERNELS_CPU_EXP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHGRAD_KERNELS_CPU_EXP_INL_H
#undef MESHGRAD_KERNELS_CPU_EXP_INL_H
#else
#define MESHGRAD_KERNELS_CPU_EXP_INL_H
#endif

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {

using Floats = Vec<float>;

// The coefficients start from the constant term.
template <class... Rest>
HWY_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(constant));
  }
}

HWY_INLINE Floats clamp_keeping_nan(Floats x, float low, float high) {
#if HWY_ARCH_X86
  // These instructions return their second operand if either is NaN.
  return hn::Min(splat(high), hn::Max(splat(low), x));
#else
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Clamp(x, splat(low), splat(high)));
#endif
}

// exp(x) as 2^n exp(r), within 2 ulp. Results under 1.7e-38 become zero, which spares softmax the cost of subnormals.
HWY_INLINE Floats exponential(Floats x) {
  x = clamp_keeping_nan(x, -87.4F, 89.0F);
  // Adding this rounds to the integer n, and leaves the exponent field of 2^(n - 1) in the low bits. Unlike 2^n, that
  // is finite for every finite result; the polynomial is doubled to match.
  const Floats rounder = splat(0x1.8p23F + 126);
  const Floats shifted = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Floats n = hn::Sub(shifted, rounder);
  const Floats r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  const Floats doubled = polynomial(r, 2.0F, 2.0F, 0.99999988F, 0.33333042F, 0.083336778F, 0.016737420F, 0.0027629226F);
  return hn::Mul(doubled, hn::BitCast(Tag<float>(), hn::ShiftLeft<23>(hn::BitCast(Tag<std::uint32_t>(), shifted))));
}

HWY_INLINE Vec<double> exponential(Vec<double> x) {
  double lanes[kLanes<double>];
  hn::StoreU(x, Tag<double>(), lanes);
  for (double& lane : lanes) lane = std::exp(lane);
  return hn::LoadU(Tag<double>(), lanes);
}

}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
