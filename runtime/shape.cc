#include "meshgrad/runtime/shape.h"

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad {

Shape Shape::filled(int ndim, std::int64_t value) {
  Shape result;
  for (int dim = 0; dim < ndim; ++dim) result.push_back(value);
  return result;
}

Shape Shape::slice(int first, int last) const {
  Shape result;
  for (int dim = first; dim < last; ++dim) result.push_back(sizes_[dim]);
  return result;
}

Shape Shape::append(const Shape& tail) const {
  Shape result = *this;
  for (const std::int64_t size : tail) result.push_back(size);
  return result;
}

Shape Shape::with(int dim, std::int64_t size) const {
  Shape result = *this;
  result[dim] = size;
  return result;
}

void Shape::too_many_dims() { internal::fail("a tensor can have at most ", kMaxDims, " dims"); }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int dim = 0; dim < shape.ndim(); ++dim) out << (dim == 0 ? "" : ",") << shape[dim];
  return out << ']';
}

}  // namespace meshgrad
