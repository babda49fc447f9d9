#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

#include "meshgrad/runtime/half.h"

namespace meshgrad {

enum class DType : std::uint8_t { kBool, kUInt8, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

constexpr bool is_floating_point(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kFloat64; }

// Bytes in one element.
constexpr std::int64_t element_size(DType dtype) {
  constexpr std::int64_t kSizes[] = {1, 1, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// The dtype of an arithmetic result, as in PyTorch.
constexpr DType promote_types(DType a, DType b) {
  if (a != b && element_size(a) == 2 && element_size(b) == 2) return DType::kFloat32;
  return a < b ? b : a;
}

// The dtype whose elements are T.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>)
    return DType::kBool;
  else if constexpr (std::is_same_v<T, std::uint8_t>)
    return DType::kUInt8;
  else if constexpr (std::is_same_v<T, std::int32_t>)
    return DType::kInt32;
  else if constexpr (std::is_same_v<T, long> || std::is_same_v<T, long long>)
    return DType::kInt64;
  else if constexpr (std::is_same_v<T, Float16>)
    return DType::kFloat16;
  else if constexpr (std::is_same_v<T, BFloat16>)
    return DType::kBFloat16;
  else if constexpr (std::is_same_v<T, float>)
    return DType::kFloat32;
  else if constexpr (std::is_same_v<T, double>)
    return DType::kFloat64;
  else
    static_assert(!std::is_same_v<T, T>, "no dtype has this element type");
}

// PyTorch's names: "float32", "bfloat16", "int64", "bool" and so on.
std::string_view to_string(DType dtype);
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace meshgrad
