#pragma once

#include <vector>

#include "meshgrad/runtime/dense_tensor.h"
#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::test {

// A CPU tensor of small whole numbers, which every dtype holds, and adds, exactly.
inline DenseTensor pattern(std::int64_t count, DType dtype, int seed) {
  DenseTensor tensor = DenseTensor::empty({count}, dtype);
  internal::visit_dtype(dtype, [&]<class T>() {
    for (std::int64_t i = 0; i < count; ++i) tensor.data<T>()[i] = T((i * i + 3 * i * seed + seed) % 7 % 4);
  });
  return tensor;
}

inline std::vector<double> values(const DenseTensor& tensor) {
  const DenseTensor host = tensor.to(Device::kCpu);
  return internal::visit_dtype(
      host.dtype(), [&]<class T>() { return std::vector<double>(host.data<T>(), host.data<T>() + host.numel()); });
}

}  // namespace meshgrad::test
