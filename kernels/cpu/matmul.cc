// Chooses how each product is computed.
#include "meshgrad/kernels/internal/matmul.h"

#include "meshgrad/kernels/cpu/blocked_matmul.h"
#include "meshgrad/kernels/cpu/onednn_matmul.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/copy.h"

namespace meshgrad::kernels::cpu {
namespace {

void write_bias(const Product& product, In bias, Out out) {
  if (!bias.defined()) return fill(0, out);
  const StridedCopy copy{{product.batch * product.m, product.n}, {bias, 0, {0, 1}}, {out, 0, {product.n, 1}}};
  copy_strided({&copy, 1});
}

bool suits_onednn(const Product& product) { return product.m * product.k * product.n > (1 << 18); }

void matmul_on_cpu(const Product& product, In a, In b, In bias, Out out) {
  if (product.batch == 0 || product.m == 0 || product.n == 0) return;
  if (product.k == 0) return write_bias(product, bias, out);
  if (suits_onednn(product) && onednn_is_native(out.dtype())) return onednn_matmul(product, a, b, bias, out);
  if (is_narrow(out.dtype())) {
    const DenseTensor wide = DenseTensor::empty(out.shape(), DType::kFloat32);
    matmul_on_cpu(product, widened(a), widened(b), widened(bias), wide);
    return cast(wide, out);
  }
  visit_wide(out.dtype(), [&]<class T>() {
    blocked_matmul(product, a.data<T>(), b.data<T>(), static_cast<const T*>(bias.raw_data()), out.data<T>());
  });
}

const bool kAdded = matmul.implement(Device::kCpu, matmul_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
