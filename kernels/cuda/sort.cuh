#pragma once

#include "meshgrad/kernels/cuda/launch.cuh"

namespace meshgrad::cuda {

// Ordered by key and then by index. No two in a line are equal, so there is only one sorted order.
struct alignas(16) SortEntry {
  std::uint64_t key;
  int64_t index;

  __device__ bool operator<(const SortEntry& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// Sorts each line of `entries`, scratch memory that holds [lines, length] of them. Returns it, or another like it.
DenseTensor sort_lines(DenseTensor entries, int64_t lines, int64_t length);

}  // namespace meshgrad::cuda
