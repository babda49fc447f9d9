// Matrix products on cuBLASLt, queued on the compute stream.
#pragma once

#include <cstdint>

#include "meshgrad/runtime/dtype.h"

namespace meshgrad::cuda {

// A batch of row-major matrices in device memory. Strides are in elements, and describe the matrices as stored; a batch
// stride of 0 repeats one input. With `transposed`, the product reads the transpose of what is stored.
struct Matrix {
  void* data;
  DType dtype;
  std::int64_t row_stride;
  std::int64_t batch_stride;
  bool transposed;
};

// out[m, n] = alpha a[m, k] b[k, n] + beta out, for each of `batch`. a and b share a float dtype; out has it too, or is
// float32 if they are 16-bit. Any size may be 0. With a beta of 0, out is not read.
void gemm(std::int64_t batch, std::int64_t m, std::int64_t k, std::int64_t n, double alpha, const Matrix& a,
          const Matrix& b, double beta, const Matrix& out);

// out = a b + bias in one pass, where bias has n elements of out's dtype. False, with nothing done, if cuBLASLt has no
// such kernel for these matrices.
bool gemm_with_bias(std::int64_t m, std::int64_t k, std::int64_t n, const Matrix& a, const Matrix& b, const void* bias,
                    const Matrix& out);

}  // namespace meshgrad::cuda
