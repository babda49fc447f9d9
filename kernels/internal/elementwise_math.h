// What each elementwise op means for one element, shared by the CPU and CUDA kernels. T is the type computed in: bool,
// an integer, float or double.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "meshgrad/kernels/internal/elementwise.h"
#include "meshgrad/kernels/internal/host_device.h"

namespace meshgrad::kernels {

inline constexpr double kSqrtHalf = 0.70710678118654752440;
inline constexpr double kInverseSqrtTwoPi = 0.39894228040143267794;
// The tanh form of GELU is x sigmoid(x (kGeluLinear + kGeluCubic x^2)).
inline constexpr double kGeluLinear = 4 * kInverseSqrtTwoPi;
inline constexpr double kGeluCubic = 0.044715 * kGeluLinear;

constexpr bool needs_float(Unary op) { return op >= Unary::kExp; }
constexpr bool needs_float(Binary op) { return op >= Binary::kDiv; }

// Signed overflow is undefined, so signed integers are computed unsigned.
template <class T>
using Wrapping = std::conditional_t<std::is_same_v<T, std::int32_t>, std::uint32_t,
                                    std::conditional_t<std::is_same_v<T, std::int64_t>, std::uint64_t, T>>;

template <class T>
MESHGRAD_HOST_DEVICE bool is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression): std::isnan is not for integers on a GPU
}

template <class T>
MESHGRAD_HOST_DEVICE T logistic(T x) {
  return T(1) / (T(1) + std::exp(-x));
}

template <Unary kOp, class T>
MESHGRAD_HOST_DEVICE T evaluate(T x) {
  if constexpr (kOp == Unary::kNeg)
    return static_cast<T>(-static_cast<Wrapping<T>>(x));
  else if constexpr (kOp == Unary::kAbs && std::is_floating_point_v<T>)
    return std::fabs(x);
  else if constexpr (kOp == Unary::kAbs)
    return x > T(0) ? x : evaluate<Unary::kNeg>(x);
  else if constexpr (kOp == Unary::kSign)
    return x > T(0) ? T(1) : (x <= T(0) && x != T(0) ? T(-1) : T(0));
  else if constexpr (kOp == Unary::kRelu)
    return x <= T(0) ? T(0) : x;
  else if constexpr (kOp == Unary::kExp)
    return std::exp(x);
  else if constexpr (kOp == Unary::kLog)
    return std::log(x);
  else if constexpr (kOp == Unary::kSqrt)
    return std::sqrt(x);
  else if constexpr (kOp == Unary::kRsqrt)
    return T(1) / std::sqrt(x);
  else if constexpr (kOp == Unary::kSin)
    return std::sin(x);
  else if constexpr (kOp == Unary::kCos)
    return std::cos(x);
  else if constexpr (kOp == Unary::kTanh)
    return std::tanh(x);
  else if constexpr (kOp == Unary::kErf)
    return std::erf(x);
  else if constexpr (kOp == Unary::kSigmoid)
    return logistic(x);
  else if constexpr (kOp == Unary::kSilu)
    return x * logistic(x);
  else if constexpr (kOp == Unary::kGelu)
    return T(0.5) * x * (T(1) + std::erf(x * T(kSqrtHalf)));
  else
    return x * logistic(x * (T(kGeluLinear) + T(kGeluCubic) * x * x));
}

template <class T>
MESHGRAD_HOST_DEVICE T integer_power(T base, T exponent) {
  std::uint64_t result = 1;
  for (auto square = static_cast<std::uint64_t>(base); exponent > 0; exponent /= 2, square *= square) {
    if (exponent % 2 == 1) result *= square;
  }
  return static_cast<T>(result);
}

// The slope of an activation at x.
template <Binary kOp, class T>
MESHGRAD_HOST_DEVICE T slope(T x) {
  if constexpr (kOp == Binary::kSiluGrad) {
    const T s = logistic(x);
    return s * (T(1) + x * (T(1) - s));
  } else if constexpr (kOp == Binary::kGeluGrad) {
    return T(0.5) * (T(1) + std::erf(x * T(kSqrtHalf))) + x * T(kInverseSqrtTwoPi) * std::exp(T(-0.5) * x * x);
  } else {
    const T s = logistic(x * (T(kGeluLinear) + T(kGeluCubic) * x * x));
    return s + s * (T(1) - s) * x * (T(kGeluLinear) + T(3 * kGeluCubic) * x * x);
  }
}

template <Binary kOp, class T>
MESHGRAD_HOST_DEVICE T evaluate(T a, T b) {
  using W = Wrapping<T>;
  if constexpr (kOp == Binary::kAdd)
    return static_cast<T>(static_cast<W>(a) + static_cast<W>(b));
  else if constexpr (kOp == Binary::kSub)
    return static_cast<T>(static_cast<W>(a) - static_cast<W>(b));
  else if constexpr (kOp == Binary::kMul && std::is_same_v<T, bool>)
    return a && b;
  else if constexpr (kOp == Binary::kMul)
    return static_cast<T>(static_cast<W>(a) * static_cast<W>(b));
  else if constexpr (kOp == Binary::kMax)
    return a > b || is_nan(a) ? a : b;
  else if constexpr (kOp == Binary::kMin)
    return a < b || is_nan(a) ? a : b;
  else if constexpr (kOp == Binary::kPow && std::is_integral_v<T>)
    return integer_power(a, b);
  else if constexpr (kOp == Binary::kPow)
    return std::pow(a, b);
  else if constexpr (kOp == Binary::kDiv)
    return a / b;
  else if constexpr (kOp == Binary::kReluGrad)
    return b <= T(0) ? T(0) : a;
  else
    return a * slope<kOp>(b);
}

template <class T>
MESHGRAD_HOST_DEVICE bool evaluate(Compare op, T a, T b) {
  switch (op) {
    case Compare::kEq:
      return a == b;
    case Compare::kNe:
      return a != b;
    case Compare::kLt:
      return a < b;
    case Compare::kLe:
      return a <= b;
    case Compare::kGt:
      return a > b;
    default:
      return a >= b;
  }
}

}  // namespace meshgrad::kernels
