// The counter-based generator behind every random number, Philox4x32-10. What an element draws depends only on the
// seed, the number of the draw and the element's global row-major index, so no layout or device changes it.
#pragma once

#include <cstdint>

#include "meshgrad/kernels/internal/host_device.h"

namespace meshgrad::kernels {

struct RandomKey {
  std::uint64_t seed = 0;
  std::uint64_t draw = 0;
};

struct RandomBlock {
  std::uint32_t words[4];
};

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::uint32_t kPhiloxMultiplier0 = 0xD2511F53U;
inline constexpr std::uint32_t kPhiloxMultiplier1 = 0xCD9E8D57U;
inline constexpr std::uint32_t kPhiloxKeyStep0 = 0x9E3779B9U;
inline constexpr std::uint32_t kPhiloxKeyStep1 = 0xBB67AE85U;

// Element i owns word i % 4 of block i / 4.
MESHGRAD_HOST_DEVICE inline RandomBlock philox(RandomKey key, std::uint64_t block) {
  RandomBlock c{{static_cast<std::uint32_t>(block), static_cast<std::uint32_t>(block >> 32),
                 static_cast<std::uint32_t>(key.draw), static_cast<std::uint32_t>(key.draw >> 32)}};
  auto k0 = static_cast<std::uint32_t>(key.seed);
  auto k1 = static_cast<std::uint32_t>(key.seed >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round, k0 += kPhiloxKeyStep0, k1 += kPhiloxKeyStep1) {
    const std::uint64_t p0 = std::uint64_t{kPhiloxMultiplier0} * c.words[0];
    const std::uint64_t p1 = std::uint64_t{kPhiloxMultiplier1} * c.words[2];
    c = {{static_cast<std::uint32_t>(p1 >> 32) ^ c.words[1] ^ k0, static_cast<std::uint32_t>(p1),
          static_cast<std::uint32_t>(p0 >> 32) ^ c.words[3] ^ k1, static_cast<std::uint32_t>(p0)}};
  }
  return c;
}

// The word's top `bits` bits as a number in [0, 1).
MESHGRAD_HOST_DEVICE inline float unit_interval(std::uint32_t word, int bits = 24) {
  return static_cast<float>(word >> (32 - bits)) / static_cast<float>(1U << bits);
}

// Dropout keeps an element whose word is at least this. `p` is in [0, 1).
MESHGRAD_HOST_DEVICE inline std::uint32_t dropout_threshold(double p) { return static_cast<std::uint32_t>(p * 0x1p32); }

}  // namespace meshgrad::kernels
