// Reading a tensor's values. Every rank of the job makes the call and gets them, even outside the tensor's mesh, so do
// not put one under `if (rank == 0)`. A tensor on Mesh::local() is read by its rank alone.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

// A copy of the whole tensor in host memory, converted to `dtype`.
DenseTensor to_dense(const DistTensor& x, DType dtype);

// Its elements in row-major order.
template <class T>
std::vector<T> to_vector(const DistTensor& x) {
  const DenseTensor whole = to_dense(x, dtype_of<T>());
  return std::vector<T>(whole.data<T>(), whole.data<T>() + whole.numel());
}

namespace internal {
void check_one_element(const DistTensor& x);
}

// Its only element.
template <class T>
T item(const DistTensor& x) {
  internal::check_one_element(x);
  return *to_dense(x, dtype_of<T>()).template data<T>();
}

}  // namespace meshgrad
