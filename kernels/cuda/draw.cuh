#pragma once

#include "meshgrad/kernels/cuda/pack.cuh"
#include "meshgrad/kernels/internal/philox.h"

namespace meshgrad::cuda {

// The words of the N elements from global index `first` on, after `transform` has seen each Philox block. N is a
// multiple of 4, so a piece that starts on a block wastes nothing.
template <int N, class Transform>
__device__ __forceinline__ Pack<std::uint32_t, N> draw_words(kernels::RandomKey key, std::uint64_t first,
                                                             const Transform& transform) {
  const auto skew = static_cast<unsigned>(first % 4);
  Pack<std::uint32_t, N + 4> words{};
  unrolled<N / 4 + 1>([&](int b) {
    if (b == N / 4 && skew == 0) return;
    const kernels::RandomBlock block = transform(kernels::philox(key, first / 4 + b));
    unrolled<4>([&](int j) { words[4 * b + j] = block.words[j]; });
  });
  // Two conditional shifts, because an index that is not constant would move the words out of registers.
  if ((skew & 2U) != 0) unrolled<N + 1>([&](int j) { words[j] = words[j + 2]; });
  Pack<std::uint32_t, N> result;
  unrolled<N>([&](int j) { result[j] = (skew & 1U) != 0 ? words[j + 1] : words[j]; });
  return result;
}

template <int N>
__device__ __forceinline__ Pack<std::uint32_t, N> draw_words(kernels::RandomKey key, std::uint64_t first) {
  return draw_words<N>(key, first, [](kernels::RandomBlock block) { return block; });
}

}  // namespace meshgrad::cuda
