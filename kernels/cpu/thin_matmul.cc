#include "meshgrad/kernels/cpu/thin_matmul.h"

#include <algorithm>

#include "meshgrad/kernels/cpu/packing.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/cpu/workspace.h"

#ifndef MESHGRAD_KERNELS_CPU_THIN_MATMUL_CC
#define MESHGRAD_KERNELS_CPU_THIN_MATMUL_CC
namespace meshgrad::kernels::cpu {
namespace {

// Rows of a go through the registers this many at a time, unless there is only one.
constexpr std::int64_t kRowsAtOnce = 4;
constexpr std::int64_t kPrefetchLines = 32;

// sums += a b, for one thread's columns. Rows of zeros fill up a's last group.
struct Thin {
  std::int64_t rows;
  Rows<const float> a;
  Stored b;
  bool transpose_b;
  Rows<float> sums;
};

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/thin_matmul.cc"
#include "meshgrad/kernels/cpu/product_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

// The dot products of kRows rows of a, from `row` on, with kStreams rows of b that lie `apart`, from `column` on.
template <int kRows, int kStreams, class Element>
HWY_INLINE void add_dots(const Thin& thin, std::int64_t row, std::int64_t column, std::int64_t apart) {
  constexpr std::int64_t kLine = kCacheLine / sizeof(Element);
  const Tag<float> d;
  const Rows<const float> a = thin.a.from(row);
  const Rows<const Element> b{thin.b.as<const Element>().row(column), apart * thin.b.stride};
  const std::int64_t depth = thin.b.columns;
  Vec<float> sums[kRows * kStreams];
  for (Vec<float>& sum : sums) sum = hn::Zero(d);
  const auto add_vectors = [&](std::int64_t k) MESHGRAD_VECTOR_BODY {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) {
      const Vec<float> weights = load_widened(d, b.row(s) + k);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r)
        sums[s * kRows + r] = hn::MulAdd(hn::LoadU(d, a.row(r) + k), weights, sums[s * kRows + r]);
    }
  };
  std::int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
    for (int s = 0; s < kStreams; ++s) __builtin_prefetch(b.row(s) + k + kPrefetchLines * kLine);
    for (std::int64_t i = 0; i < kLine; i += kLanes<float>) add_vectors(k + i);
  }
  for (; k + kLanes<float> <= depth; k += kLanes<float>) add_vectors(k);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kStreams; ++i) {
    float sum = hn::ReduceSum(d, sums[i]);
    for (std::int64_t j = k; j < depth; ++j) sum += a.row(i % kRows)[j] * static_cast<float>(b.row(i / kRows)[j]);
    thin.sums.row(row + i % kRows)[column + i / kRows * apart] += sum;
  }
}

// For b stored as [n, k]. One core gets more from memory through several long streams than through one, so b's rows
// are cut into kStreams runs, which are read side by side.
template <int kRows, int kStreams, class Element>
HWY_NOINLINE void add_all_dots(const Thin& thin) {
  const std::int64_t run = thin.b.rows / kStreams;
  for (std::int64_t column = 0; column < run; ++column) {
    for (std::int64_t row = 0; row < thin.rows; row += kRows)
      add_dots<kRows, kStreams, Element>(thin, row, column, run);
  }
  for (std::int64_t column = run * kStreams; column < thin.b.rows; ++column) {
    for (std::int64_t row = 0; row < thin.rows; ++row) add_dots<1, 1, Element>(thin, row, column, 0);
  }
}

// For b stored as [k, n]: adds kDepth of its rows, from row k on, each times an element of a.
template <int kDepth, class Element>
HWY_INLINE void add_scaled_rows(const Thin& thin, std::int64_t k) {
  const Tag<float> d;
  const Rows<const Element> b = thin.b.as<const Element>().from(k);
  const std::int64_t columns = thin.b.columns;
  for (std::int64_t row = 0; row < thin.rows; ++row) {
    const float* factors = thin.a.row(row) + k;
    float* __restrict sums = thin.sums.row(row);
    std::int64_t c = 0;
    for (; c + kLanes<float> <= columns; c += kLanes<float>) {
      Vec<float> sum = hn::LoadU(d, sums + c);
      for (int i = 0; i < kDepth; ++i) {
        __builtin_prefetch(b.row(kDepth + i) + c, 0, 2);
        sum = hn::MulAdd(splat(factors[i]), load_widened(d, b.row(i) + c), sum);
      }
      hn::StoreU(sum, d, sums + c);
    }
    for (; c < columns; ++c) {
      for (int i = 0; i < kDepth; ++i) sums[c] += factors[i] * static_cast<float>(b.row(i)[c]);
    }
  }
}

template <class Element>
void multiply_thin_as(const Thin& thin) {
  if (thin.transpose_b)
    return thin.rows == 1 ? add_all_dots<1, 4, Element>(thin) : add_all_dots<kRowsAtOnce, 2, Element>(thin);
  std::int64_t k = 0;
  for (; k + 4 <= thin.b.rows; k += 4) add_scaled_rows<4, Element>(thin, k);
  for (; k < thin.b.rows; ++k) add_scaled_rows<1, Element>(thin, k);
}

void multiply_thin(const Thin& thin) {
  if (thin.b.dtype == DType::kFloat32) return multiply_thin_as<float>(thin);
  thin.b.dtype == DType::kBFloat16 ? multiply_thin_as<BFloat16>(thin) : multiply_thin_as<Float16>(thin);
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

// Threads take whole multiples of this many columns, so a column's arithmetic is the same for any count of threads.
constexpr std::int64_t kColumnsTogether = 32;

Stored matrix_of(In tensor, std::int64_t index, std::int64_t rows, std::int64_t columns, bool is_transposed) {
  if (is_transposed) std::swap(rows, columns);
  return {address_of(tensor, index * rows * columns), tensor.dtype(), rows, columns, columns};
}

// Computes `out`, which is some columns of the result, given the same columns of b and of the optional bias.
void multiply_columns(const Thin& thin, const Stored& bias, bool adds, const Stored& out) {
  const std::int64_t padded_rows = out.rows == 1 ? 1 : ceil_div(out.rows, kRowsAtOnce) * kRowsAtOnce;
  for (std::int64_t r = 0; r < padded_rows; ++r) std::fill_n(thin.sums.row(r), out.columns, 0.0F);
  if (adds || bias.data != nullptr) pack(adds ? out : bias, Pairing::kNone, false, thin.sums);
  MESHGRAD_BEST(multiply_thin)(thin);
  for (std::int64_t r = 0; r < out.rows; ++r) {
    if (is_narrow(out.dtype)) {
      narrow(thin.sums.row(r), out.dtype, out.address(r), out.columns);
    } else {
      std::copy_n(thin.sums.row(r), out.columns, out.as<float>().row(r));
    }
  }
}

}  // namespace

bool is_thin(const Product& p, DType dtype) {
  // Each of b's rows must be long enough to repay the sum over a vector's lanes, or the call for it.
  return dtype != DType::kFloat64 && (p.transpose_b ? p.m <= 2 * kRowsAtOnce && p.k >= 32 : p.m <= 4 && p.n >= 32);
}

void thin_matmul(const Product& p, In a, In b, In bias, Out out) {
  const std::int64_t padded_rows = ceil_div(p.m, kRowsAtOnce) * kRowsAtOnce;
  const std::int64_t a_stride = ceil_div(p.k, 16) * 16;
  const std::int64_t sums_stride = ceil_div(p.n, 16) * 16;
  const Rows<float> wide_a{workspace_of<float>(padded_rows * (a_stride + sums_stride)), a_stride};
  const Rows<float> sums{wide_a.row(padded_rows), sums_stride};
  if (p.m > 1) std::fill(wide_a.row(p.m), wide_a.row(padded_rows), 0.0F);
  for (std::int64_t i = 0; i < p.batch; ++i) {
    pack(matrix_of(a, i, p.m, p.k, p.transpose_a), Pairing::kNone, p.transpose_a, wide_a);
    const Stored all_of_b = matrix_of(b, i, p.k, p.n, p.transpose_b);
    parallel_for(ceil_div(p.n, kColumnsTogether), kColumnsTogether * p.k, [&](std::int64_t first, std::int64_t last) {
      const std::int64_t column = first * kColumnsTogether;
      const std::int64_t columns = std::min(p.n, last * kColumnsTogether) - column;
      const Stored part =
          p.transpose_b ? all_of_b.part(column, 0, columns, p.k) : all_of_b.part(0, column, p.k, columns);
      const Stored offsets =
          bias.defined() ? Stored{address_of(bias, column), bias.dtype(), p.m, columns, 0} : Stored();
      multiply_columns({p.m, wide_a, part, p.transpose_b, sums.from(0, column)}, offsets, p.adds,
                       matrix_of(out, i, p.m, p.n, false).part(0, column, p.m, columns));
    });
  }
}

}  // namespace meshgrad::kernels::cpu
#endif
