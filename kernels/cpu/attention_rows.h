// How attention's threads get rows of q, k and v into their scratch memory, and results out of it.
#pragma once

#include <algorithm>

#include "meshgrad/kernels/cpu/attention_scores.h"
#include "meshgrad/kernels/cpu/bfloat16_method.h"
#include "meshgrad/kernels/cpu/packing.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad::kernels::cpu {

inline constexpr std::int64_t kTileQueries = 32;
inline constexpr std::int64_t kTileKeys = 128;

constexpr std::int64_t padded(std::int64_t count) { return ceil_div(count, kScorePadding) * kScorePadding; }

// Some positions of one head, or some heads at one position.
struct Span {
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
  bool across_heads = false;

  std::int64_t head_of(std::int64_t row) const { return across_heads ? head + row : head; }
  std::int64_t position_of(std::int64_t row) const { return across_heads ? first : first + row; }
  std::int64_t offset(const Heads& heads) const { return heads.offset(batch, first, head); }
  std::int64_t stride(const Heads& heads) const { return across_heads ? heads.head_stride() : heads.position_stride(); }
};

template <class T>
Rows<T> in_place(const Heads& heads, const Span& span) {
  return {heads.tensor.data<T>() + span.offset(heads), span.stride(heads)};
}

inline Stored stored(const Heads& heads, const Span& span) {
  return {address_of(heads.tensor, span.offset(heads)), heads.tensor.dtype(), span.count, heads.size(),
          span.stride(heads)};
}

inline Prefetcher prefetcher(const Heads& heads, const Span& span) { return stored(heads, span).prefetcher(); }

template <class T>
Rows<T> pack(const Heads& heads, const Span& span, Rows<T> to, Pairing pairing = Pairing::kNone) {
  pack(stored(heads, span), pairing, false, to);
  return to;
}

// The span where it is, or in `buffer` if it has to be widened.
template <class T>
Rows<T> readable(const Heads& heads, const Span& span, Rows<T> buffer) {
  return is_narrow(heads.tensor.dtype()) ? pack(heads, span, buffer) : in_place<T>(heads, span);
}

// Writes rows times optional factors to a span, and may overwrite them.
template <class T>
void unpack(Rows<T> from, const T* factors, const Heads& heads, const Span& span) {
  if (!is_narrow(heads.tensor.dtype())) {
    scale_rows<T>(span.count, heads.size(), from, factors, in_place<T>(heads, span));
  } else if constexpr (std::is_same_v<T, float>) {
    if (factors != nullptr) scale_rows<T>(span.count, heads.size(), from, factors, from);
    for (std::int64_t r = 0, at = span.offset(heads); r < span.count; ++r, at += span.stride(heads)) {
      narrow(from.row(r), heads.tensor.dtype(), address_of(heads.tensor, at), heads.size());
    }
  }
}

// One thread's scratch memory, handed out as matrices with padded rows. Without memory it only measures.
template <class T>
class Arena {
 public:
  explicit Arena(T* memory = nullptr) : memory_(memory) {}

  Rows<T> take(std::int64_t rows, std::int64_t columns) {
    const Rows<T> matrix{memory_ == nullptr ? nullptr : memory_ + used_, padded(columns)};
    used_ += rows * matrix.stride;
    return matrix;
  }
  std::int64_t used() const { return used_; }

 private:
  T* memory_;
  std::int64_t used_ = 0;
};

// How a call's products are made: of single elements, or of pairs of bfloat16. With pairs, the probabilities and the
// scores' gradients are rounded to bfloat16 before they are multiplied, as they are on a GPU. Sums are never rounded.
template <class T>
class Multiplier {
 public:
  Multiplier(DType dtype, bool packs_keys)
      : in_pairs_(packs_keys && dtype == DType::kBFloat16 && bfloat16_method() == BFloat16Method::kPairs) {}

  bool in_pairs() const { return in_pairs_; }
  // How to pack an operand of a product that sums along its rows, or down its columns.
  Pairing along_rows() const { return in_pairs_ ? Pairing::kInRows : Pairing::kNone; }
  Pairing down_columns() const { return in_pairs_ ? Pairing::kInColumns : Pairing::kNone; }
  // The words that this many elements of such a sum take.
  std::int64_t words(std::int64_t elements) const { return in_pairs_ ? ceil_div(elements, 2) : elements; }

  // A tile of scratch memory as an operand: the tile itself, or its pairs in `buffer`.
  Rows<T> operand(Rows<T> tile, std::int64_t rows, std::int64_t columns, Pairing pairing, Rows<T> buffer) const {
    if (!in_pairs_) return tile;
    pack({tile.data, dtype_of<T>(), rows, columns, tile.stride}, pairing, false, buffer);
    return buffer;
  }

  // `product.k` counts elements.
  void operator()(TileProduct<T> product, std::span<Prefetcher> upcoming) const {
    product.k = words(product.k);
    if constexpr (std::is_same_v<T, float>) {
      if (in_pairs_) return multiply_pairs(product, upcoming);
    }
    multiply(product, upcoming);
  }

 private:
  bool in_pairs_;
};

// One head's keys or values, transposed a tile at a time: [tiles, words of a head, kTileKeys].
template <class T>
class Transposed {
 public:
  // The count of words is made even, because packing may write a row more.
  Transposed(Arena<T>& arena, std::int64_t positions, std::int64_t words)
      : words_(words + words % 2),
        tiles_(arena.take(ceil_div(positions, kTileKeys) * words_, std::min(positions, kTileKeys))) {}

  void fill(const Stored& from, Pairing pairing) {
    for (std::int64_t first = 0; first < from.rows; first += kTileKeys) {
      const std::int64_t count = std::min(kTileKeys, from.rows - first);
      pack(from.part(first, 0, count, from.columns), pairing, true, tile(first));
      // Products run over the padding, where a leftover subnormal could slow them.
      for (std::int64_t r = 0; r < words_; ++r)
        std::fill(tile(first).row(r) + count, tile(first).row(r) + padded(count), T(0));
    }
  }
  // From this key to the end of its tile.
  Rows<T> tile(std::int64_t key) const { return tiles_.from(key / kTileKeys * words_, key % kTileKeys); }

 private:
  std::int64_t words_;
  Rows<T> tiles_;
};

}  // namespace meshgrad::kernels::cpu
