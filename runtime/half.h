// The two 16-bit float types, as storage: convert to float to compute. Conversions round to nearest, ties to even.
#pragma once

#include <bit>
#include <cstdint>

namespace meshgrad {

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  explicit constexpr BFloat16(float value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}
  constexpr operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    return static_cast<std::uint16_t>(nan ? (wide >> 16) | 0x40U : (wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16);
  }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
  explicit constexpr Float16(float value) : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}
  constexpr operator float() const {
    const std::uint32_t sign = (bits & 0x8000U) << 16;
    const std::uint32_t rest = bits & 0x7fffU;
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
    const std::uint32_t normal = (rest << 13) + (rest >= 0x7c00U ? 0x70000000U : 0x38000000U);
    return std::bit_cast<float>(sign | (rest < 0x400U ? subnormal : normal));
  }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t wide) {
    const std::uint32_t rest = wide & 0x7fffffffU;
    std::uint32_t result = (rest - 0x38000000U + 0xfffU + ((rest >> 13) & 1U)) >> 13;
    if (rest >= 0x47800000U) result = rest > 0x7f800000U ? 0x7e00U : 0x7c00U;
    // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the float.
    if (rest < 0x38800000U) result = std::bit_cast<std::uint32_t>(std::bit_cast<float>(rest) + 0.5F) - 0x3f000000U;
    return static_cast<std::uint16_t>(((wide >> 16) & 0x8000U) | result);
  }
};

}  // namespace meshgrad
