#include "meshgrad/kernels/cpu/transpose.h"

#include <algorithm>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/transpose.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

using Words = hn::CappedTag<float, 8>;
constexpr std::int64_t kTileRows = hn::MaxLanes(Words());

// Four words of a row, and of the row four below it if the vector has room: loads do the shuffles that cross halves.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const float* row, std::int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == 8) {
    return hn::Combine(d, hn::LoadU(hn::Half<D>(), row + 4 * stride), hn::LoadU(hn::Half<D>(), row));
  } else {
    return hn::LoadU(d, row);
  }
}

HWY_INLINE void transpose_tile(const float* from, std::int64_t from_stride, float* to, std::int64_t to_stride) {
  const Words d;
  const auto r0 = load_quads(d, from, from_stride);
  const auto r1 = load_quads(d, from + from_stride, from_stride);
  const auto r2 = load_quads(d, from + 2 * from_stride, from_stride);
  const auto r3 = load_quads(d, from + 3 * from_stride, from_stride);
  const auto low02 = hn::InterleaveLower(d, r0, r2);
  const auto low13 = hn::InterleaveLower(d, r1, r3);
  const auto high02 = hn::InterleaveUpper(d, r0, r2);
  const auto high13 = hn::InterleaveUpper(d, r1, r3);
  hn::StoreU(hn::InterleaveLower(d, low02, low13), d, to);
  hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, to + to_stride);
  hn::StoreU(hn::InterleaveLower(d, high02, high13), d, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, to + 3 * to_stride);
}

// Needs at least 8 rows and 4 columns, because the last tiles overlap their neighbours instead of being partial. It
// uses up each cache line of the input at once: with a stride that is a power of two, few of them fit in the cache.
void transpose_words(std::int64_t rows, std::int64_t columns, const float* from, std::int64_t from_stride, float* to,
                     std::int64_t to_stride) {
  constexpr std::int64_t kLine = 16;
  for (std::int64_t band = 0; band < rows; band += kLine) {
    const std::int64_t band_end = std::min(rows, band + kLine);
    for (std::int64_t line = 0; line < columns; line += kLine) {
      for (std::int64_t row = band; row < band_end; row += kTileRows) {
        const std::int64_t r = std::min(row, rows - kTileRows);
        for (std::int64_t column = line; column < std::min(columns, line + kLine); column += 4) {
          const std::int64_t c = std::min(column, columns - 4);
          transpose_tile(from + r * from_stride + c, from_stride, to + c * to_stride + r, to_stride);
        }
      }
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

template <std::int64_t kBytes>
void transpose_elements(std::int64_t rows, std::int64_t columns, const void* from, std::int64_t from_stride, void* to,
                        std::int64_t to_stride) {
  constexpr std::int64_t kBand = 32;
  for (std::int64_t band = 0; band < rows; band += kBand) {
    const std::int64_t band_end = std::min(rows, band + kBand);
    for (std::int64_t c = 0; c < columns; ++c) {
      for (std::int64_t r = band; r < band_end; ++r) {
        std::memcpy(static_cast<std::byte*>(to) + (c * to_stride + r) * kBytes,
                    static_cast<const std::byte*>(from) + (r * from_stride + c) * kBytes, kBytes);
      }
    }
  }
}

}  // namespace

void transpose(std::int64_t element_bytes, std::int64_t rows, std::int64_t columns, const void* from,
               std::int64_t from_stride, void* to, std::int64_t to_stride) {
  if (element_bytes == 1) return transpose_elements<1>(rows, columns, from, from_stride, to, to_stride);
  if (element_bytes == 2) return transpose_elements<2>(rows, columns, from, from_stride, to, to_stride);
  if (element_bytes == 8) return transpose_elements<8>(rows, columns, from, from_stride, to, to_stride);
  if (rows < 8 || columns < 4) return transpose_elements<4>(rows, columns, from, from_stride, to, to_stride);
  const auto best = MESHGRAD_BEST(transpose_words);
  best(rows, columns, static_cast<const float*>(from), from_stride, static_cast<float*>(to), to_stride);
}

}  // namespace meshgrad::kernels::cpu
#endif
