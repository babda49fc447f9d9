#include "meshgrad/kernels/cpu/tile_product.h"

#include "meshgrad/kernels/cpu/pair_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/tile_product.cc"
#include "meshgrad/kernels/cpu/product_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

// Computes kRows rows of kVectors vectors of c in registers. `at` is the place of the first vector in a row.
template <bool kPairs, int kRows, int kVectors, class T, class Place>
HWY_NOINLINE void multiply_in_registers(const TileProduct<T>& product, std::int64_t row, Place at,
                                        std::span<Prefetcher> upcoming) {
  constexpr std::int64_t kPrefetchPeriod = kRows * kVectors * kLanes<float> >= 256 ? 16 : 64;
  Vec<T> sums[kRows][kVectors];
  const Rows<const T> start = product.start;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        start.data == nullptr ? splat(T(0)) : at.load(start.row(row + i / kVectors) + i % kVectors * kLanes<T>);
  }
  const std::int64_t a_row_step = product.transpose_a ? 1 : product.a.stride;
  const std::int64_t a_step = product.transpose_a ? product.a.stride : 1;
  const std::int64_t b_step = product.b.stride;
  const T* a = product.a.data + row * a_row_step;
  const T* b = product.b.data;
  for (std::int64_t left = product.k; left > 0; --left, a += a_step, b += b_step) {
    if (left % kPrefetchPeriod == 0) {
      for (Prefetcher& matrix : upcoming) matrix.step();
    }
    Vec<T> b_row[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b_row[v] = at.load(b + v * kLanes<T>);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> factor = splat(a[r * a_row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<kPairs>(factor, b_row[v], sums[r][v]);
    }
  }
  const Rows<T> c = product.c;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    at.store(sums[i / kVectors][i % kVectors], c.row(row + i / kVectors) + i % kVectors * kLanes<T>);
  }
}

template <bool kPairs, int kVectors, class T, class Place>
void multiply_strip(const TileProduct<T>& product, Place at, std::span<Prefetcher> upcoming) {
  std::int64_t row = 0;
  // Eight rows go as four and four, because two have too few sums to hide the latency of an addition.
  for (; product.m - row >= 6 && product.m - row != 8; row += 6)
    multiply_in_registers<kPairs, 6, kVectors>(product, row, at, upcoming);
  for (; product.m - row >= 4; row += 4) multiply_in_registers<kPairs, 4, kVectors>(product, row, at, upcoming);
  for (; row < product.m; ++row) multiply_in_registers<kPairs, 1, kVectors>(product, row, at, upcoming);
}

template <class T, bool kPairs = false>
void multiply_tiles(const TileProduct<T>& product, std::span<Prefetcher> upcoming) {
  std::int64_t column = 0;
  for (; product.n - column >= kTileVectors * kLanes<T>; column += kTileVectors * kLanes<T>) {
    multiply_strip<kPairs, kTileVectors>(product, Whole<T>{column}, upcoming);
  }
  for (; product.n - column >= 2 * kLanes<T>; column += 2 * kLanes<T>)
    multiply_strip<kPairs, 2>(product, Whole<T>{column}, upcoming);
  for_each_vector<T>(column, product.n,
                     [&](auto at) MESHGRAD_VECTOR_BODY { multiply_strip<kPairs, 1>(product, at, upcoming); });
}

void multiply_tiles_of_pairs(const TileProduct<float>& product, std::span<Prefetcher> upcoming) {
  multiply_tiles<float, true>(product, upcoming);
}

bool multiplies_pairs() { return HWY_NATIVE_DOT_BF16; }

template <class T>
void multiply_dots(const TileProduct<T>& product) {
  for (std::int64_t column = 0; column < product.n; ++column) {
    const T* b = product.b.row(column);
    for (std::int64_t row = 0; row < product.m; ++row) {
      const T* a = product.a.row(row);
      const T dot = sum_of<T>(product.k, [&](auto at) MESHGRAD_VECTOR_BODY { return hn::Mul(at.load(a), at.load(b)); });
      product.c.row(row)[column] = product.start.data == nullptr ? dot : dot + product.start.row(row)[column];
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

template <class T>
void multiply(const TileProduct<T>& product, std::span<Prefetcher> upcoming) {
  MESHGRAD_BEST_FOR(T, multiply_tiles)(product, upcoming);
}

void multiply_pairs(const TileProduct<float>& product, std::span<Prefetcher> upcoming) {
  MESHGRAD_BEST(multiply_tiles_of_pairs)(product, upcoming);
}

bool has_instruction_for_pairs() { return MESHGRAD_BEST(multiplies_pairs)(); }

template <class T>
void multiply_by_dots(const TileProduct<T>& product) {
  MESHGRAD_BEST_FOR(T, multiply_dots)(product);
}

template void multiply(const TileProduct<float>&, std::span<Prefetcher>);
template void multiply(const TileProduct<double>&, std::span<Prefetcher>);
template void multiply_by_dots(const TileProduct<float>&);
template void multiply_by_dots(const TileProduct<double>&);

}  // namespace meshgrad::kernels::cpu
#endif
