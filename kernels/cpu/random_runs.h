// Random numbers for a run of consecutive global elements, from `first` on, on the calling thread.
#pragma once

#include <cstdint>

#include "meshgrad/kernels/internal/philox.h"

namespace meshgrad::kernels::cpu {

// The most elements in a run.
inline constexpr std::int64_t kRandomRun = 1024;

// unit_interval(word, bits)
void uniform_run(RandomKey key, std::uint64_t first, std::int64_t count, int bits, float* out);

// Box-Muller, with mean 0 and deviation 1.
void normal_run(RandomKey key, std::uint64_t first, std::int64_t count, float* out);

// Dropout of float or double. `out` may be x.
template <class T>
void dropout_run(RandomKey key, std::uint64_t first, std::int64_t count, double p, const T* x, T* out);

}  // namespace meshgrad::kernels::cpu
