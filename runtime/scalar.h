#pragma once

#include <concepts>
#include <cstdint>

#include "meshgrad/runtime/dtype.h"

namespace meshgrad {

// A C++ number given to an op. It remembers whether it was a bool, an integer or a float, for type promotion, and keeps
// 64-bit integers exact.
class Scalar {
 public:
  constexpr Scalar() = default;
  template <std::integral T>
  constexpr Scalar(T value)
      : real_(static_cast<double>(value)),
        integer_(static_cast<std::int64_t>(value)),
        dtype_(std::same_as<T, bool> ? DType::kBool : DType::kInt64) {}
  template <std::floating_point T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)), dtype_(DType::kFloat64) {}

  // kBool, kInt64 or kFloat64.
  constexpr DType dtype() const { return dtype_; }

  template <class T>
  constexpr T to() const {
    if constexpr (std::same_as<T, bool>)
      return real_ != 0;
    else if constexpr (std::integral<T>)
      return static_cast<T>(dtype_ == DType::kFloat64 ? truncated() : integer_);
    else if constexpr (std::floating_point<T>)
      return static_cast<T>(real_);
    else
      return T(static_cast<float>(real_));
  }

 private:
  constexpr std::int64_t truncated() const {
    if (real_ >= 0x1p63) return INT64_MAX;
    return real_ > -0x1p63 ? static_cast<std::int64_t>(real_) : INT64_MIN;
  }

  double real_ = 0;
  std::int64_t integer_ = 0;
  DType dtype_ = DType::kInt64;
};

}  // namespace meshgrad
