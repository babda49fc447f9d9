#include "cuda_kernels/twins.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/elementwise_math.h"
#include "meshgrad/kernels/internal/random.h"
#include "meshgrad/runtime/internal/dims.h"

namespace meshgrad::test {
namespace {

using kernels::Binary;
using kernels::Unary;

TEST(Twins, EveryKernelRunsOnBothDevices) {
  ASSERT_TRUE(cuda_is_available());
  int count = 0;
  for (const auto* entry = kernels::KernelEntry::first(); entry != nullptr; entry = entry->next, ++count) {
    EXPECT_NE(entry->functions[static_cast<int>(Device::kCpu)], nullptr) << entry->name << " has no CPU kernel";
    EXPECT_NE(entry->functions[static_cast<int>(Device::kCuda)], nullptr) << entry->name << " has no CUDA kernel";
  }
  EXPECT_GT(count, 30);
}

// Random values that start with the awkward ones.
DenseTensor with_specials(Tensors& t, const Shape& shape, DType dtype, double low = -4) {
  std::vector<double> values = t.draw(shape.numel(), low, 4);
  if (is_floating_point(dtype) && values.size() > 4) std::ranges::copy(std::vector{0.0, -0.0, kNan}, values.begin());
  return t.of(values, shape, dtype);
}

TEST(Elementwise, Unary) {
  for (const DType dtype : kAllDTypes) {
    for (int code = 0; code <= static_cast<int>(Unary::kGeluTanh) && dtype != DType::kBool; ++code) {
      const auto op = static_cast<Unary>(code);
      if (kernels::needs_float(op) && !is_floating_point(dtype)) continue;
      for (const int64_t size : {0, op == Unary::kRelu ? 4613 : 77}) {
        expect_twins(text("unary ", code, ' ', dtype, ' ', size), {}, [&](Tensors& t) {
          const DenseTensor x = t.result(with_specials(t, {size}, dtype));
          kernels::unary(op, x, t.output({size}, dtype));
          kernels::unary(op, x, x);
        });
      }
    }
  }
}

TEST(Elementwise, Binary) {
  for (const DType dtype : kAllDTypes) {
    for (int code = 0; code <= static_cast<int>(Binary::kGeluTanhGrad); ++code) {
      const auto op = static_cast<Binary>(code);
      if ((kernels::needs_float(op) && !is_floating_point(dtype)) || (op == Binary::kPow && dtype == DType::kBool))
        continue;
      expect_twins(text("binary ", code, ' ', dtype), {}, [&](Tensors& t) {
        const DenseTensor a = t.random({77}, dtype, -4, 4);
        const DenseTensor b = with_specials(t, {77}, dtype, op == Binary::kPow ? 0 : -4);
        kernels::binary(op, a, b, t.output({77}, dtype));
        if (op > Binary::kDiv) return;
        for (const int scalar : {2, 3}) {
          kernels::binary_scalar(op, b, scalar, kernels::Side::kLeft, t.output({77}, dtype));
          kernels::binary_scalar(op, a, scalar, kernels::Side::kRight, t.output({77}, dtype));
        }
      });
    }
  }
}

TEST(Elementwise, Compare) {
  for (const DType dtype : kAllDTypes) {
    expect_twins(text(dtype), kExact, [&](Tensors& t) {
      const DenseTensor a = with_specials(t, {9, 1}, dtype);
      const DenseTensor b = with_specials(t, {19}, dtype);
      for (int op = 0; op <= static_cast<int>(kernels::Compare::kGe); ++op) {
        kernels::compare(static_cast<kernels::Compare>(op), a, b, t.output({9, 19}, DType::kBool));
      }
    });
  }
}

TEST(Elementwise, Broadcasts) {
  const Shape cases[][3] = {{{}, {}, {}},
                            {{0, 3}, {3}, {0, 3}},
                            {{3, 0}, {3, 1}, {3, 0}},
                            {{4613}, {}, {4613}},
                            {{70, 40}, {40}, {70, 40}},
                            {{5, 1, 3, 1}, {2, 1, 19}, {5, 2, 3, 19}},
                            {{2, 1, 2, 1, 2, 1, 2, 1}, {2, 1, 2, 1, 2, 1, 3}, {2, 2, 2, 2, 2, 2, 2, 3}}};
  for (const DType dtype : kAllDTypes) {
    for (const auto& shapes : cases) {
      expect_twins(text(dtype, shapes[0], shapes[1]), kExact, [&](Tensors& t) {
        const DenseTensor a = t.random(shapes[0], dtype);
        const DenseTensor b = t.random(shapes[1], dtype);
        const DenseTensor sum = t.output(shapes[2], dtype);
        kernels::binary(Binary::kAdd, a, b, sum);
        kernels::binary(Binary::kMax, b, sum, sum);
        kernels::binary_scalar(Binary::kMul, a, 3, kernels::Side::kRight, t.output(shapes[0], dtype));
        const DenseTensor less = t.output(shapes[2], DType::kBool);
        kernels::compare(kernels::Compare::kLt, a, b, less);
        kernels::where(less, a, b, t.output(shapes[2], dtype));
        kernels::where(t.random(shapes[1], DType::kBool), sum, a, t.output(shapes[2], dtype));
      });
    }
  }
}

TEST(Copy, FillAndIota) {
  for (const DType dtype : kAllDTypes) {
    for (const int64_t size : {0, 1, 4613}) {
      expect_twins(text(dtype, ' ', size), kExact, [&](Tensors& t) {
        kernels::fill(-3.3, t.output({size}, dtype));
        kernels::fill(INT64_MAX - 2, t.output({size}, dtype));
        if (dtype == DType::kBool) return;
        const bool real = is_floating_point(dtype);
        kernels::iota(real ? Scalar(-7.3) : Scalar(-7), real ? Scalar(0.1) : Scalar(3), 5, t.output({size / 7}, dtype));
      });
    }
  }
}

TEST(Copy, Cast) {
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      expect_twins(text(from, " to ", to), kExact, [&](Tensors& t) {
        const int64_t size = element_size(from) + element_size(to) == 6 ? 2311 : 531;
        std::vector<double> values = t.draw(size, -250, 250);
        if (is_floating_point(from))
          std::ranges::copy(std::vector{kNan, kInfinity, -1e30, 0.0, 3e9, 1e-6}, values.begin());
        kernels::cast(t.of(values, {size}, from), t.output({size}, to));
        kernels::cast(t.random({0}, from), t.output({0}, to));
      });
    }
  }
}

kernels::StridedCopy permuted(Tensors& t, const Shape& shape, const Shape& order, DType dtype) {
  Shape sizes;
  Shape strides;
  for (const int64_t dim : order) {
    sizes.push_back(shape[dim]);
    strides.push_back(internal::contiguous_strides(shape)[dim]);
  }
  return {sizes,
          {t.random(shape, dtype, -99, 99), 0, strides},
          {t.output(sizes, dtype), 0, internal::contiguous_strides(sizes)}};
}

TEST(Copy, Strided) {
  for (const DType dtype : kAllDTypes) {
    expect_twins(text(dtype), kExact, [&](Tensors& t) {
      std::vector copies{permuted(t, {}, {}, dtype),
                         permuted(t, {3, 0}, {1, 0}, dtype),
                         permuted(t, {67, 130}, {1, 0}, dtype),
                         permuted(t, {3, 13, 2, 17}, {3, 0, 2, 1}, dtype),
                         permuted(t, {301, 3}, {1, 0}, dtype),
                         permuted(t, {3, 5, 7, 16}, {0, 2, 1, 3}, dtype),
                         permuted(t, {2, 2, 2, 2, 2, 2, 2, 3}, {7, 6, 5, 4, 3, 2, 1, 0}, dtype)};
      copies.push_back({{4, 5, 6}, {t.random({5}, dtype), 0, {0, 1, 0}}, {t.output({120}, dtype), 0, {30, 6, 1}}});
      // More pieces than one launch takes, of every width, with gaps between them that must stay as they are.
      const DenseTensor joined = t.output({5, 400}, dtype);
      for (int64_t width = 1, first = 0; width < 24; first += ++width) {
        copies.push_back({{5, width}, {t.random({5, 32}, dtype, -99, 99), 8, {32, 1}}, {joined, first, {400, 1}}});
      }
      kernels::copy_strided(copies);
    });
  }
}

struct Shard {
  Shape whole;
  Shape offset;
  Shape shape;
};

const Shard kShards[] = {{{}, {}, {}},
                         {{5, 4}, {5, 0}, {0, 4}},
                         {{5000}, {3}, {4613}},
                         {{7, 9, 23}, {2, 1, 2}, {4, 5, 19}},
                         {{9, 6}, {1, 5}, {7, 1}},
                         {{4, 16}, {int64_t{1} << 40, 0}, {3, 16}}};

TEST(Random, HasTheSameBitsAsTheCpu) {
  for (const Shard& shard : kShards) {
    const kernels::Draw draw{{0x123456789abcdef, 0x500000007}, shard.whole, shard.offset};
    expect_twins(text("integers ", shard.shape), kExact, [&](Tensors& t) {
      kernels::random_integers(draw, -5, 1000, t.output(shard.shape, DType::kInt64));
      kernels::random_integers(draw, INT64_MIN, INT64_MAX, t.output(shard.shape, DType::kInt64));
    });
    for (const DType dtype : kFloats) {
      expect_twins(text(dtype, shard.shape), kExact, [&](Tensors& t) {
        kernels::random_uniform(draw, t.output(shard.shape, dtype));
        kernels::dropout(draw, 0.3, t.random(shard.shape, dtype), t.output(shard.shape, dtype));
      });
      expect_twins(text("normal ", dtype, shard.shape), {16, DType::kFloat32},
                   [&](Tensors& t) { kernels::random_normal(draw, 1, 3, t.output(shard.shape, dtype)); });
    }
  }
}

}  // namespace
}  // namespace meshgrad::test
