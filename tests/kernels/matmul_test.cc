#include "meshgrad/kernels/internal/matmul.h"

#include <cmath>

#include "kernels/fixture.h"

namespace meshgrad::kernels::test {
namespace {

// Large products are checked at every `spacing`th element, and the others are taken from `result`.
Values expected_product(const Product& p, const Values& a, const Values& b, In bias, Values result) {
  const Values offsets = bias.defined() ? values(bias) : Values(p.n);
  const std::int64_t spacing = std::ssize(result) * p.k > 500000 ? 97 : 1;
  for (std::int64_t at = std::ssize(result) - 1; at >= 0; at -= spacing) {
    const auto [batch, i, j] = std::array{at / p.n / p.m, at / p.n % p.m, at % p.n};
    const double* row = a.data() + batch * p.m * p.k + (p.transpose_a ? i : i * p.k);
    const double* column = b.data() + batch * p.k * p.n + (p.transpose_b ? j * p.k : j);
    double sum = offsets[j];
    for (std::int64_t k = 0; k < p.k; ++k)
      sum += row[p.transpose_a ? k * p.m : k] * column[p.transpose_b ? k : k * p.n];
    result[at] = sum;
  }
  return result;
}

TEST_P(Kernels, ProductsInEveryLayout) {
  const Product sizes[] = {{1, 0, 3, 4},
                           {0, 2, 3, 4},
                           {1, 2, 3, 0},
                           {2, 3, 0, 5},
                           {1, 1, 1, 1},
                           {3, 8, 5, 19},
                           {1, 23, 7, 117},
                           {1, 1, 300, 70},
                           {1, 2, 1030, 3},
                           {2, 67, 290, 131},
                           {1, 300, 40, 77},
                           {1, 128, 256, 256},
                           {1, 40, 300, 50},
                           // Thin ones, with and without a last group of rows.
                           {2, 1, 77, 131},
                           {1, 4, 64, 96},
                           {1, 5, 131, 45},
                           {1, 8, 33, 70},
                           // Several passes over an odd depth, blocks of rows, and runs of panels.
                           {1, 14, 1601, 70},
                           {1, 13, 801, 1100},
                           {1, 531, 9, 65},
                           {1, 9, 35, 4200}};
  for (Product p : sizes) {
    for (const DType dtype : kFloats) {
      const DenseTensor a = random({p.batch, p.m, p.k}, dtype);
      const DenseTensor b = random({p.batch, p.k, p.n}, dtype);
      const Values a_values = values(a);
      const Values b_values = values(b);
      for (int layout = 0; layout < 4; ++layout) {
        p.transpose_a = layout / 2 == 1;
        p.transpose_b = layout % 2 == 1;
        const DenseTensor bias = layout == 1 || layout == 2 ? random({p.n}, dtype) : DenseTensor();
        const DenseTensor out = blank({p.batch, p.m, p.n}, dtype);
        matmul(p, a, b, bias, out);
        EXPECT_TRUE(near(out, expected_product(p, a_values, b_values, bias, values(out)), 4, p.k + 1))
            << "k " << p.k << " layout " << layout;
        if (bias.defined() || element_size(dtype) == 2) continue;
        Values doubled = values(out);
        for (double& value : doubled) value *= 2;
        Product again = p;
        again.adds = true;
        matmul(again, a, b, bias, out);
        EXPECT_TRUE(near(out, doubled, 8, p.k + 1)) << "adding, k " << p.k << " layout " << layout;
      }
    }
  }
}

// Under autocast, a weight's gradient is float32, and further micro-batches add to it.
TEST_P(Kernels, NarrowProductsAddToFloat32) {
  for (Product p : {Product{1, 3, 40, 37}, Product{1, 70, 803, 131}, Product{2, 128, 64, 128}}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      const DenseTensor a = random({p.batch, p.m, p.k}, dtype);
      const DenseTensor b = random({p.batch, p.k, p.n}, dtype);
      for (int layout = 0; layout < 4; ++layout) {
        p.transpose_a = layout / 2 == 1;
        p.transpose_b = layout % 2 == 1;
        p.adds = false;
        const DenseTensor out = blank({p.batch, p.m, p.n}, DType::kFloat32);
        matmul(p, a, b, {}, out);
        Values expected = expected_product(p, values(a), values(b), {}, values(out));
        EXPECT_TRUE(near(out, expected, 4, p.k + 1)) << "k " << p.k << " layout " << layout;
        for (double& value : expected) value *= 2;
        p.adds = true;
        matmul(p, a, b, {}, out);
        EXPECT_TRUE(near(out, expected, 8, p.k + 1)) << "adding, k " << p.k << " layout " << layout;
      }
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::test
