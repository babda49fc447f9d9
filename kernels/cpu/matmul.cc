// Chooses how each product is computed.
#include "meshgrad/kernels/internal/matmul.h"

#include "meshgrad/kernels/cpu/bfloat16_method.h"
#include "meshgrad/kernels/cpu/blocked_matmul.h"
#include "meshgrad/kernels/cpu/onednn_matmul.h"
#include "meshgrad/kernels/cpu/thin_matmul.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/fused_matmul.h"

namespace meshgrad::kernels::cpu {
namespace {

void write_bias(const Product& product, In bias, Out out) {
  if (!bias.defined()) return fill(0, out);
  const StridedCopy copy{{product.batch * product.m, product.n}, {bias, 0, {0, 1}}, {out, 0, {product.n, 1}}};
  copy_strided({&copy, 1});
}

// The limits were measured on Zen 4, with and without AVX-512.
bool suits_onednn(const Product& p, DType dtype) {
  // A small product does not repay the cost of a call, let alone that of generating code for its shape.
  if (p.m * p.k * p.n <= (1 << 18)) return false;
  if (dtype != DType::kFloat32) return dtype == DType::kBFloat16 && bfloat16_method() == BFloat16Method::kOneDnn;
  if (p.adds && (p.transpose_b || p.batch > 1)) return false;
  // Packing pays only if each element is used many times.
  if (p.m < 64 || p.n < 64) return true;
  // On AVX2, oneDNN falls to half speed on some layouts whose strides are multiples of 4 KiB.
  if (onednn_lacks_avx512()) return false;
  return !p.transpose_b || p.k > 256;
}

void matmul_on_cpu(const Product& product, In a, In b, In bias, Out out) {
  if (product.batch == 0 || product.m == 0 || product.n == 0) return;
  if (product.k == 0) return product.adds ? void() : write_bias(product, bias, out);
  if (is_thin(product, a.dtype())) return thin_matmul(product, a, b, bias, out);
  if (suits_onednn(product, a.dtype())) return onednn_matmul(product, a, b, bias, out);
  const bool in_pairs = a.dtype() == DType::kBFloat16 && bfloat16_method() == BFloat16Method::kPairs;
  blocked_matmul(product, a, b, bias, out, in_pairs);
}

const bool kAdded =
    matmul.implement(Device::kCpu, matmul_on_cpu) && fused_matmul.implement(Device::kCpu, matmul_then_epilogue);

}  // namespace
}  // namespace meshgrad::kernels::cpu
