#include "meshgrad/runtime/internal/dims.h"

#include <algorithm>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {

int wrap_dim(std::int64_t dim, int ndim, std::string_view caller) {
  if (dim < -ndim || dim >= ndim) fail(caller, ": dim ", dim, " is out of range for ", ndim, " dims");
  return static_cast<int>(dim < 0 ? dim + ndim : dim);
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (int dim = shape.ndim() - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= shape[dim];
  }
  return strides;
}

void check_shape(const Shape& shape) {
  constexpr std::int64_t kMostElements = std::int64_t{1} << 56;
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) fail("the shape ", shape, " has a negative size");
    if (size > kMostElements / elements) fail("the shape ", shape, " has more than 2^56 elements");
    elements *= std::max<std::int64_t>(size, 1);
  }
}

}  // namespace meshgrad::internal
