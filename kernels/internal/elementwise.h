// Elementwise kernels. Inputs broadcast to the output's shape, aligned from the right. The output may be an input.
#pragma once

#include "meshgrad/kernels/internal/kernel.h"
#include "meshgrad/runtime/scalar.h"

namespace meshgrad::kernels {

enum class Unary : std::uint8_t {
  // For every dtype but bool. The sign of 0 and of NaN is 0, and relu keeps a NaN.
  kNeg,
  kAbs,
  kSign,
  kRelu,
  // For floats only.
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kSin,
  kCos,
  kTanh,
  kErf,
  kSigmoid,
  kSilu,
  kGelu,
  kGeluTanh,
};

enum class Binary : std::uint8_t {
  // For every dtype. Integers wrap; for bool, add and max are "or", and mul and min are "and". Max and min keep a NaN.
  kAdd,
  kSub,
  kMul,
  kMax,
  kMin,
  // For every dtype but bool; an integer exponent is not negative.
  kPow,
  // For floats only. The gradients take (the output's gradient, the forward input).
  kDiv,
  kReluGrad,
  kSiluGrad,
  kGeluGrad,
  kGeluTanhGrad,
};

enum class Compare : std::uint8_t { kEq, kNe, kLt, kLe, kGt, kGe };

// Which operand a scalar is.
enum class Side : std::uint8_t { kLeft, kRight };

// (op, x, out), of one dtype.
inline constinit Kernel<Unary, In, Out> unary{"unary"};

// (op, a, b, out), of one dtype.
inline constinit Kernel<Binary, In, In, Out> binary{"binary"};

// (op, x, scalar, side, out), of one dtype. The scalar is converted to the wide type. Not for the gradient ops.
inline constinit Kernel<Binary, In, Scalar, Side, Out> binary_scalar{"binary_scalar"};

// (op, a, b, out): a and b have one dtype, and out is bool.
inline constinit Kernel<Compare, In, In, Out> compare{"compare"};

// (condition, a, b, out): the condition is bool, and the rest have one dtype.
inline constinit Kernel<In, In, In, Out> where{"where"};

}  // namespace meshgrad::kernels
