// New tensors. Each rank makes only its own shard, and nothing is communicated.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "meshgrad/runtime/scalar.h"

namespace meshgrad {

struct TensorOptions {
  DType dtype = DType::kFloat32;
  Device device = default_device();
};

DistTensor full(const Shape& shape, Scalar value, const Mesh& mesh, const Placements& placements = {},
                const TensorOptions& options = {});
DistTensor zeros(const Shape& shape, const Mesh& mesh, const Placements& placements = {},
                 const TensorOptions& options = {});
DistTensor ones(const Shape& shape, const Mesh& mesh, const Placements& placements = {},
                const TensorOptions& options = {});

// With x's shape, dtype, device and layout, but Replicate in place of Partial.
DistTensor full_like(const DistTensor& x, Scalar value);
DistTensor zeros_like(const DistTensor& x);
DistTensor ones_like(const DistTensor& x);

// start, start + step, ... before `stop`. Without options it is int64 if all three are integers, and otherwise float32.
DistTensor arange(Scalar stop, const Mesh& mesh, const Placements& placements = {});
DistTensor arange(Scalar start, Scalar stop, Scalar step, const Mesh& mesh, const Placements& placements = {});
DistTensor arange(Scalar start, Scalar stop, Scalar step, const Mesh& mesh, const Placements& placements,
                  const TensorOptions& options);

// A copy of this rank's part of `whole`, which holds the same values on every rank of the mesh.
DistTensor from_dense(const DenseTensor& whole, const Mesh& mesh, const Placements& placements = {},
                      Device device = default_device());

namespace internal {
// A host tensor over the caller's memory, which must outlive it.
DenseTensor borrow(const void* data, std::int64_t count, const Shape& shape, DType dtype);
}  // namespace internal

// The same from row-major values, whose type gives the dtype.
template <class T>
DistTensor from_vector(const std::vector<T>& values, const Shape& shape, const Mesh& mesh,
                       const Placements& placements = {}, Device device = default_device()) {
  const auto count = static_cast<std::int64_t>(values.size());
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<std::uint8_t> bytes(values.begin(), values.end());
    return from_dense(internal::borrow(bytes.data(), count, shape, DType::kBool), mesh, placements, device);
  } else {
    return from_dense(internal::borrow(values.data(), count, shape, dtype_of<T>()), mesh, placements, device);
  }
}

}  // namespace meshgrad
