// A block of a is packed to stay in the second-level cache, and meets each packed panel of b in turn. While one panel
// is multiplied the next is prefetched, as is the result's, because in training weights and their gradients come from
// main memory.
#include "meshgrad/kernels/cpu/blocked_matmul.h"

#include <algorithm>

#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/prefetcher.h"
#include "meshgrad/kernels/cpu/tile_product.h"
#include "meshgrad/kernels/cpu/transpose.h"
#include "meshgrad/kernels/cpu/workspace.h"

#ifndef MESHGRAD_KERNELS_CPU_BLOCKED_MATMUL_CC
#define MESHGRAD_KERNELS_CPU_BLOCKED_MATMUL_CC
namespace meshgrad::kernels::cpu {
namespace {

constexpr std::int64_t kTileRows = 6;
constexpr std::int64_t kBlockRows = 44 * kTileRows;
constexpr std::int64_t kDepth = 256;
constexpr std::int64_t kPanelColumns = 64;
// So that a wide result is still in the last-level cache when the next depth is added to it.
constexpr std::int64_t kPanelsAtOnce = 64;
// Not a power of two, so that the rows of a tile fall in different cache sets.
constexpr std::int64_t kBlockStride = kDepth + 16;

// The next panel of each.
struct Upcoming {
  Prefetcher b;
  Prefetcher c;
};

// One thread's share of a product: `rows` rows of the result, in columns [first_column, last_column).
template <class T>
struct Share {
  const Product& product;
  Rows<const T> a;
  Rows<const T> b;
  const T* bias;
  Rows<T> c;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t last_column;
  T* block;
  T* panel;
};

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/blocked_matmul.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

// A panel is stored as strips, each as wide as a tile.
template <class T>
constexpr std::int64_t kStripColumns = kWidestTile * kLanes<T>;

// c = a b + start for one whole tile of packed operands.
template <class T>
HWY_INLINE void multiply_tile(const T* a, const T* b, std::int64_t depth, Rows<const T> start, Rows<T> c,
                              Upcoming& upcoming) {
  const Tag<T> d;
  Vec<T> sums[kTileRows * kWidestTile];
  const auto place = [](auto rows, int i) { return rows.row(i / kWidestTile) + i % kWidestTile * kLanes<T>; };
#pragma GCC unroll 24
  for (Vec<T>& sum : sums) sum = hn::Zero(d);
  const auto add_outer_product = [&]() MESHGRAD_VECTOR_BODY {
    Vec<T> b_row[kWidestTile];
#pragma GCC unroll 4
    for (int v = 0; v < kWidestTile; ++v) b_row[v] = hn::Load(d, b + v * kLanes<T>);
#pragma GCC unroll 24
    for (int i = 0; i < kTileRows * kWidestTile; ++i) {
      sums[i] = hn::MulAdd(splat(a[i / kWidestTile * kBlockStride]), b_row[i % kWidestTile], sums[i]);
    }
    ++a;
    b += kStripColumns<T>;
  };
  for (std::int64_t round = 0; round < depth / 8; ++round) {
    // A few prefetches at a time: a burst would hold up the loads of the operands.
    upcoming.b.step();
    upcoming.c.step();
    if (round < kTileRows) {
      for (std::int64_t i = 0; i < kStripColumns<T>; i += kCacheLine / sizeof(T))
        __builtin_prefetch(c.row(round) + i, 1);
    }
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) add_outer_product();
  }
#pragma GCC unroll 1
  for (int k = 0; k < depth % 8; ++k) add_outer_product();
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kWidestTile; ++i) {
    hn::StoreU(start.data == nullptr ? sums[i] : hn::Add(sums[i], hn::LoadU(d, place(start, i))), d, place(c, i));
  }
}

template <class T>
HWY_NOINLINE void multiply_strip(TileProduct<T> strip, Upcoming& upcoming) {
  // Eight rows are left to go as four and four.
  for (; strip.m >= kTileRows && strip.m != 8 && strip.n == kStripColumns<T>; strip.m -= kTileRows) {
    multiply_tile(strip.a.data, strip.b.data, strip.k, strip.start, strip.c, upcoming);
    strip.a = strip.a.from(kTileRows);
    strip.c = strip.c.from(kTileRows);
    strip.start = strip.start.from(kTileRows);
  }
  if (strip.m > 0) multiply(strip);
}

// `from` is stored as [columns, rows] if it is transposed.
template <class T>
void pack(Rows<const T> from, bool transposed, std::int64_t rows, std::int64_t columns, Rows<T> to) {
  if (transposed) return transpose(sizeof(T), columns, rows, from.data, from.stride, to.data, to.stride);
  for (std::int64_t r = 0; r < rows; ++r) {
    for_each_vector<T>(columns, [&](auto at) MESHGRAD_VECTOR_BODY { at.store(at.load(from.row(r)), to.row(r)); });
  }
}

template <class T>
Rows<const T> part_of_b(const Share<T>& share, std::int64_t k, std::int64_t column) {
  return share.product.transpose_b ? share.b.from(column, k) : share.b.from(k, column);
}

// For the panel after the one at (k, column).
template <class T>
Prefetcher next_panel(const Share<T>& share, std::int64_t k, std::int64_t column) {
  column += kPanelColumns;
  if (column >= share.last_column) {
    column = share.first_column;
    k += kDepth;
  }
  if (k >= share.product.k) return {};
  std::int64_t rows = std::min(kDepth, share.product.k - k);
  std::int64_t columns = std::min(kPanelColumns, share.last_column - column);
  if (share.product.transpose_b) std::swap(rows, columns);
  return {part_of_b(share, k, column).data, sizeof(T), rows, columns, share.b.stride};
}

template <class T>
void multiply_share(const Share<T>& share) {
  const Product& p = share.product;
  const Rows<T> block{share.block, kBlockStride};
  for (std::int64_t k = 0; k < p.k; k += kDepth) {
    const std::int64_t depth = std::min(kDepth, p.k - k);
    pack(p.transpose_a ? share.a.from(k) : share.a.from(0, k), p.transpose_a, share.rows, depth, block);
    for (std::int64_t first = share.first_column; first < share.last_column; first += kPanelColumns) {
      const std::int64_t last = std::min(share.last_column, first + kPanelColumns);
      Upcoming upcoming{next_panel(share, k, first)};
      if (k == 0 && last < share.last_column) {
        upcoming.c = {share.c.from(0, last).data, sizeof(T), share.rows,
                      std::min(kPanelColumns, share.last_column - last), share.c.stride};
      }
      for (std::int64_t column = first; column < last; column += kStripColumns<T>) {
        const std::int64_t columns = std::min(kStripColumns<T>, last - column);
        const Rows<T> strip{share.panel, kStripColumns<T>};
        pack(part_of_b(share, k, column), p.transpose_b, depth, columns, strip);
        const Rows<T> c = share.c.from(0, column);
        const Rows<const T> bias{share.bias == nullptr ? nullptr : share.bias + column, 0};
        multiply_strip<T>({share.rows, depth, columns, block, false, strip, c, k == 0 && !p.adds ? bias : c}, upcoming);
      }
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

template <class T>
void blocked_matmul(const Product& p, const T* a, const T* b, const T* bias, T* out) {
  const std::int64_t block_rows = ceil_div(ceil_div(p.m, ceil_div(p.m, kBlockRows)), kTileRows) * kTileRows;
  const std::int64_t blocks = ceil_div(p.m, block_rows);
  const std::int64_t panels = ceil_div(p.n, kPanelColumns);
  const std::int64_t tasks = p.batch * blocks * panels;
  const std::int64_t cost = block_rows * p.k * std::min(p.n, kPanelColumns) / 8;
  const int threads = threads_for(tasks, cost);
  const std::int64_t block_size = block_rows * kBlockStride;
  const std::int64_t share_size = block_size + kDepth * kPanelColumns;
  T* const scratch = workspace_of<T>(threads * share_size);
  const auto run = MESHGRAD_BEST_FOR(T, multiply_share);
  parallel_for(threads, cost * tasks, [&](std::int64_t first, std::int64_t last) {
    T* memory = scratch + first * share_size;
    const std::int64_t end = tasks * last / threads;
    for (std::int64_t task = tasks * first / threads; task < end;) {
      const std::int64_t taken = std::min({panels - task % panels, end - task, kPanelsAtOnce});
      const std::int64_t i = task / panels / blocks;
      const std::int64_t row = task / panels % blocks * block_rows;
      run({.product = p,
           .a = {a + i * p.m * p.k + (p.transpose_a ? row : row * p.k), p.transpose_a ? p.m : p.k},
           .b = {b + i * p.k * p.n, p.transpose_b ? p.k : p.n},
           .bias = bias,
           .c = {out + (i * p.m + row) * p.n, p.n},
           .rows = std::min(block_rows, p.m - row),
           .first_column = task % panels * kPanelColumns,
           .last_column = std::min(p.n, (task % panels + taken) * kPanelColumns),
           .block = memory,
           .panel = memory + block_size});
      task += taken;
    }
  });
}

template void blocked_matmul(const Product&, const float*, const float*, const float*, float*);
template void blocked_matmul(const Product&, const double*, const double*, const double*, double*);

}  // namespace meshgrad::kernels::cpu
#endif
