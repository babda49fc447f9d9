#pragma once

#include <string_view>

#include "meshgrad/runtime/shape.h"

namespace meshgrad::internal {

// `dim` in [0, ndim), where a negative one counts from the end. The error for any other starts with `caller`.
int wrap_dim(std::int64_t dim, int ndim, std::string_view caller);

// The strides of a contiguous row-major tensor, in elements.
Shape contiguous_strides(const Shape& shape);

// Refuses a negative size, and a shape whose bytes could overflow 64 bits.
void check_shape(const Shape& shape);

}  // namespace meshgrad::internal
