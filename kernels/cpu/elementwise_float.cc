// The float32 ops of elementwise_math.h, on vectors.
#include <cfloat>
#include <cmath>

#include "meshgrad/kernels/cpu/elementwise_runs.h"
#include "meshgrad/kernels/internal/elementwise_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/elementwise_float.cc"
#include "meshgrad/kernels/cpu/exp-inl.h"

// Highway's headers must follow the choice of targets.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr Tag<float> kFloats;

HWY_INLINE Floats constant(double value) { return splat(static_cast<float>(value)); }

HWY_NOINLINE Floats each_lane(float (*function)(float), Floats x) {
  float lanes[kLanes<float>];
  hn::StoreU(x, kFloats, lanes);
  for (float& lane : lanes) lane = function(lane);
  return hn::LoadU(kFloats, lanes);
}

// `result` in the lanes where it is valid, and the C library's answer in the rare others.
template <Unary kOp>
HWY_INLINE Floats patched(Floats x, hn::Mask<Tag<float>> valid, Floats result) {
  if (HWY_LIKELY(hn::AllTrue(kFloats, valid))) return result;
  return hn::IfThenElse(valid, result, each_lane(evaluate<kOp, float>, x));
}

HWY_INLINE Floats sigmoid(Floats x) { return hn::Div(splat(1.0F), hn::Add(splat(1.0F), exponential(hn::Neg(x)))); }

// The polynomial is that of Cephes.
HWY_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = hn::Abs(x);
  const Floats square = hn::Mul(x, x);
  const Floats series =
      polynomial(square, -3.33332819e-1F, 1.33314422e-1F, -5.37397156e-2F, 2.06390888e-2F, -5.70498873e-3F);
  const Floats small = hn::MulAdd(hn::Mul(series, square), size, size);
  const Floats large =
      hn::Sub(splat(1.0F), hn::Div(splat(2.0F), hn::Add(exponential(hn::Add(size, size)), splat(1.0F))));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(0.625F)), small, large), x);
}

// The polynomials are Norbert Juffa's.
HWY_INLINE Floats error_function(Floats x) {
  const Floats size = clamp_keeping_nan(hn::Abs(x), 0.0F, 4.0F);
  const Floats series = polynomial(hn::Mul(size, size), 1.28379166e-1F, -3.76125336e-1F, 1.12819925e-1F,
                                   -2.67681349e-2F, 4.99119423e-3F, -5.96761703e-4F);
  const Floats decay = polynomial(size, -1.28717512e-1F, -6.34846687e-1F, -1.06777877e-1F, 2.42546219e-2F,
                                  -3.88396438e-3F, 3.83197126e-4F, -1.72853470e-5F);
  const Floats large = hn::Sub(splat(1.0F), exponential(hn::MulSub(decay, size, size)));
  return hn::CopySign(hn::IfThenElse(hn::Lt(size, splat(0.927734375F)), hn::MulAdd(series, size, size), large), x);
}

HWY_INLINE Floats normal_cdf(Floats x) {
  return hn::MulAdd(error_function(hn::Mul(x, constant(kSqrtHalf))), splat(0.5F), splat(0.5F));
}

// 1 + exp(-u), where the tanh form of GELU is x sigmoid(u).
HWY_INLINE Floats gelu_divisor(Floats x) {
  const Floats minus_u = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), constant(-kGeluCubic), constant(-kGeluLinear)));
  return hn::Add(splat(1.0F), exponential(minus_u));
}

template <Unary kOp>
HWY_INLINE Floats apply(Floats x) {
  const Floats zero = splat(0.0F);
  if constexpr (kOp == Unary::kNeg)
    return hn::Neg(x);
  else if constexpr (kOp == Unary::kAbs)
    return hn::Abs(x);
  else if constexpr (kOp == Unary::kSign)
    return hn::IfThenElseZero(hn::Gt(hn::Abs(x), zero), hn::CopySign(splat(1.0F), x));
  else if constexpr (kOp == Unary::kRelu)
    return hn::IfThenZeroElse(hn::Le(x, zero), x);
  else if constexpr (kOp == Unary::kExp)  // the gap is where the result is subnormal
    return patched<kOp>(x, hn::Or(hn::Gt(x, splat(-86.0F)), hn::Lt(x, splat(-104.0F))), exponential(x));
  else if constexpr (kOp == Unary::kLog)
    return patched<kOp>(x, hn::And(hn::Ge(x, splat(FLT_MIN)), hn::Le(x, splat(FLT_MAX))), hn::Log(kFloats, x));
  else if constexpr (kOp == Unary::kSqrt)
    return hn::Sqrt(x);
  else if constexpr (kOp == Unary::kRsqrt)
    return hn::Div(splat(1.0F), hn::Sqrt(x));
  else if constexpr (kOp == Unary::kSin)
    return patched<kOp>(x, hn::Lt(hn::Abs(x), splat(1000.0F)), hn::Sin(kFloats, x));
  else if constexpr (kOp == Unary::kCos)
    return patched<kOp>(x, hn::Lt(hn::Abs(x), splat(1000.0F)), hn::Cos(kFloats, x));
  else if constexpr (kOp == Unary::kTanh)
    return hyperbolic_tangent(x);
  else if constexpr (kOp == Unary::kErf)
    return error_function(x);
  else if constexpr (kOp == Unary::kSigmoid)
    return sigmoid(x);
  else if constexpr (kOp == Unary::kSilu)
    return hn::Mul(x, sigmoid(x));
  else if constexpr (kOp == Unary::kGelu)
    return hn::Mul(x, normal_cdf(x));
  else
    return hn::Div(x, gelu_divisor(x));
}

template <Binary kOp>
HWY_INLINE Floats slope_at(Floats x) {
  const Floats one = splat(1.0F);
  if constexpr (kOp == Binary::kSiluGrad) {
    const Floats s = sigmoid(x);
    return hn::Mul(s, hn::MulAdd(x, hn::Sub(one, s), one));
  } else if constexpr (kOp == Binary::kGeluGrad) {
    const Floats bell = exponential(hn::Mul(hn::Mul(x, x), splat(-0.5F)));
    return hn::MulAdd(hn::Mul(x, constant(kInverseSqrtTwoPi)), bell, normal_cdf(x));
  } else {
    const Floats s = hn::Div(one, gelu_divisor(x));
    const Floats inner_slope = hn::MulAdd(hn::Mul(x, x), constant(3 * kGeluCubic), constant(kGeluLinear));
    return hn::MulAdd(hn::Mul(hn::NegMulAdd(s, s, s), x), inner_slope, s);
  }
}

template <Binary kOp>
HWY_INLINE Floats apply(Floats a, Floats b) {
  if constexpr (kOp == Binary::kAdd)
    return hn::Add(a, b);
  else if constexpr (kOp == Binary::kSub)
    return hn::Sub(a, b);
  else if constexpr (kOp == Binary::kMul)
    return hn::Mul(a, b);
  else if constexpr (kOp == Binary::kMax)
    return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
  else if constexpr (kOp == Binary::kMin)
    return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
  else if constexpr (kOp == Binary::kDiv)
    return hn::Div(a, b);
  else if constexpr (kOp == Binary::kReluGrad)
    return hn::IfThenZeroElse(hn::Le(b, splat(0.0F)), a);
  else
    return hn::Mul(a, slope_at<kOp>(b));
}

template <Unary kOp>
void unary_run(const void* x, void* out, std::int64_t count) {
  for_each_vector<float>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    at.store(apply<kOp>(at.load(static_cast<const float*>(x))), static_cast<float*>(out));
  });
}

template <Binary kOp>
void binary_run(const void* left, std::int64_t a_step, const void* right, std::int64_t b_step, void* out,
                std::int64_t count) {
  const auto* a = static_cast<const float*>(left);
  const auto* b = static_cast<const float*>(right);
  if constexpr (kOp == Binary::kPow) {
    if (b_step == 0 && *b == 2) return binary_run<Binary::kMul>(a, a_step, a, a_step, out, count);
    for (std::int64_t i = 0; i < count; ++i) static_cast<float*>(out)[i] = std::pow(a[i * a_step], b[i * b_step]);
  } else {
    const Floats first_a = splat(*a);
    const Floats first_b = splat(*b);
    for_each_vector<float>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
      at.store(apply<kOp>(a_step != 0 ? at.load(a) : first_a, b_step != 0 ? at.load(b) : first_b),
               static_cast<float*>(out));
    });
  }
}

template <std::size_t... kOps>
UnaryRun find_run(Unary op, std::index_sequence<kOps...> /*ops*/) {
  static constexpr UnaryRun kRuns[] = {unary_run<static_cast<Unary>(kOps)>...};
  return kRuns[static_cast<int>(op)];
}

template <std::size_t... kOps>
BinaryRun find_run(Binary op, std::index_sequence<kOps...> /*ops*/) {
  static constexpr BinaryRun kRuns[] = {binary_run<static_cast<Binary>(kOps)>...};
  return kRuns[static_cast<int>(op)];
}

UnaryRun find_unary_run(Unary op) { return find_run(op, kUnaryOps); }
BinaryRun find_binary_run(Binary op) { return find_run(op, kBinaryOps); }

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

UnaryRun float_run(Unary op) { return MESHGRAD_BEST(find_unary_run)(op); }
BinaryRun float_run(Binary op) { return MESHGRAD_BEST(find_binary_run)(op); }

}  // namespace meshgrad::kernels::cpu
#endif
