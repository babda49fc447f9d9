#include "meshgrad/kernels/internal/matmul.h"

#include <gtest/gtest.h>

#include "cuda_backend/tensors.h"

namespace meshgrad::test {
namespace {

// The elements of `host`, starting `offset` elements into an allocation.
DenseTensor placed(const DenseTensor& host, Device device, int offset) {
  DenseTensor result = DenseTensor::empty({host.numel() + offset}, host.dtype(), device).view(host.shape(), offset);
  result.copy_from(host);
  return result;
}

std::vector<double> product_on(Device device, const kernels::Product& p, DType dtype, bool biased, int offset) {
  const auto input = [&](std::int64_t count, int seed) { return placed(pattern(count, dtype, seed), device, offset); };
  const DenseTensor out = input(p.batch * p.m * p.n, 4);
  kernels::matmul(p, input(p.batch * p.m * p.k, 1), input(p.batch * p.k * p.n, 2),
                  biased ? input(p.n, 3) : DenseTensor(), out);
  return values(out);
}

class CudaMatmul : public testing::TestWithParam<DType> {};

TEST_P(CudaMatmul, MatchesTheCpuForEveryLayoutAndAlignment) {
  using P = kernels::Product;
  for (P p :
       {P{1, 16, 8, 24}, P{1, 5, 7, 3}, P{3, 2, 9, 5}, P{1, 1, 1, 1}, P{2, 3, 0, 4}, P{1, 0, 3, 2}, P{0, 2, 2, 2}}) {
    for (int bits = 0; bits < 32; ++bits) {
      p.transpose_a = (bits & 1) != 0;
      p.transpose_b = (bits & 2) != 0;
      const bool biased = (bits & 4) != 0;
      p.adds = bits >= 16 && !biased && element_size(GetParam()) > 2;
      ASSERT_EQ(product_on(Device::kCuda, p, GetParam(), biased, bits / 8 % 2),
                product_on(Device::kCpu, p, GetParam(), biased, 0))
          << Shape{p.batch, p.m, p.k, p.n} << ", variant " << bits;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Floats, CudaMatmul,
                         testing::Values(DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64));

TEST(CudaMatmulBatch, MayBeLongerThanAGridIsDeep) {
  const kernels::Product p{65535 + 2, 1, 2, 1};
  EXPECT_EQ(product_on(Device::kCuda, p, DType::kFloat32, false, 0),
            product_on(Device::kCpu, p, DType::kFloat32, false, 0));
}

}  // namespace
}  // namespace meshgrad::test
