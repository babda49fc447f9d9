#pragma once

#include <cstddef>
#include <span>

#include "meshgrad/runtime/dtype.h"
#include "meshgrad/runtime/reduce_op.h"

namespace meshgrad::internal {

// Reduces two or more host arrays of `count` elements, in their order, into `out`, which may be one of them. 16-bit
// floats are carried in float32, max and min keep a NaN, and the sum of bools is their "or".
void combine(std::span<const std::byte* const> arrays, std::byte* out, std::int64_t count, DType dtype, ReduceOp op);

}  // namespace meshgrad::internal
