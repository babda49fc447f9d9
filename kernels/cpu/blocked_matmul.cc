#include "meshgrad/kernels/cpu/blocked_matmul.h"

#include <algorithm>
#include <cstring>

#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/tile_product.h"
#include "meshgrad/kernels/cpu/transpose.h"

namespace meshgrad::kernels::cpu {
namespace {

constexpr std::int64_t kPanelColumns = 64;
constexpr std::int64_t kPanelDepth = 256;

// Columns [column, column + kPanelColumns) of one product.
template <class T>
void multiply_panel(const Product& p, const T* a, const T* b, const T* bias, T* out, std::int64_t column) {
  TileProduct<T> tile{.m = p.m, .n = std::min(kPanelColumns, p.n - column), .transpose_a = p.transpose_a};
  tile.c = {out + column, p.n};
  if (bias != nullptr) tile.start = {bias + column, 0};
  alignas(64) T panel[kPanelDepth * kPanelColumns];
  for (std::int64_t depth = 0; depth < p.k; depth += kPanelDepth) {
    tile.k = std::min(kPanelDepth, p.k - depth);
    tile.a = p.transpose_a ? Rows<const T>{a + depth * p.m, p.m} : Rows<const T>{a + depth, p.k};
    tile.b = {panel, kPanelColumns};
    if (p.transpose_b) {
      transpose(sizeof(T), tile.n, tile.k, b + column * p.k + depth, p.k, panel, kPanelColumns);
    } else {
      for (std::int64_t r = 0; r < tile.k; ++r) {
        std::memcpy(panel + r * kPanelColumns, b + (depth + r) * p.n + column, tile.n * sizeof(T));
      }
    }
    multiply(tile);
    tile.start = tile.c;
  }
}

}  // namespace

template <class T>
void blocked_matmul(const Product& p, const T* a, const T* b, const T* bias, T* out) {
  const std::int64_t panels = ceil_div(p.n, kPanelColumns);
  parallel_for(p.batch * panels, p.m * p.k * p.n / panels / 8, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t task = first; task < last; ++task) {
      const std::int64_t i = task / panels;
      multiply_panel(p, a + i * p.m * p.k, b + i * p.k * p.n, bias, out + i * p.m * p.n, task % panels * kPanelColumns);
    }
  });
}

template void blocked_matmul(const Product&, const float*, const float*, const float*, float*);
template void blocked_matmul(const Product&, const double*, const double*, const double*, double*);

}  // namespace meshgrad::kernels::cpu
