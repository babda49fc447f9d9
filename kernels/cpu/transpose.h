#pragma once

#include <cstdint>

namespace meshgrad::kernels::cpu {

// to[c * to_stride + r] = from[r * from_stride + c], for elements of 1, 2, 4 or 8 bytes. On the calling thread.
void transpose(std::int64_t element_bytes, std::int64_t rows, std::int64_t columns, const void* from,
               std::int64_t from_stride, void* to, std::int64_t to_stride);

}  // namespace meshgrad::kernels::cpu
