#include "meshgrad/kernels/internal/matmul.h"

#include "meshgrad/kernels/cuda/gemm.h"
#include "meshgrad/kernels/internal/copy.h"

namespace meshgrad::cuda {
namespace {

using kernels::In;
using kernels::Out;

Matrix matrix(In tensor, std::int64_t rows, std::int64_t columns, bool transposed) {
  return {tensor.raw_data(), tensor.dtype(), transposed ? rows : columns, rows * columns, transposed};
}

void matmul_on_cuda(const kernels::Product& product, In a, In b, In bias, Out out) {
  const auto [batch, m, k, n, transpose_a, transpose_b, adds] = product;
  if (out.numel() == 0) return;
  const Matrix left = matrix(a, m, k, transpose_a);
  const Matrix right = matrix(b, k, n, transpose_b);
  const Matrix result = matrix(out, m, n, false);
  if (!bias.defined()) return gemm(batch, m, k, n, 1, left, right, adds ? 1 : 0, result);
  if (batch == 1 && gemm_with_bias(m, k, n, left, right, bias.raw_data(), result)) return;
  // Adding the product to the bias, and not the reverse, still rounds a 16-bit result only once.
  const kernels::StridedCopy broadcast{{batch * m, n}, {bias, 0, {0, 1}}, {out, 0, {n, 1}}};
  kernels::copy_strided({&broadcast, 1});
  gemm(batch, m, k, n, 1, left, right, 1, result);
}

const bool kAdded = kernels::matmul.implement(Device::kCuda, matmul_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
