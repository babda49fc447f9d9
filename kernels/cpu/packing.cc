#include "meshgrad/kernels/cpu/packing.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "meshgrad/kernels/cpu/pair_targets.h"
#include "meshgrad/kernels/cpu/transpose.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/packing.cc"
#include "meshgrad/kernels/cpu/product_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

using One = hn::CappedTag<float, 1>;

// A reader shows a stored matrix as `rows` by `columns` words. `load` gives a vector of them, from among the first
// `whole_rows` and `whole_columns`. `word` gives any one, even a pair that lacks its second half.
struct Extent {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t whole_rows;
  std::int64_t whole_columns;
};

template <class Element>
struct Widened {
  Rows<const Element> from;
  Extent size;

  explicit Widened(const Stored& s) : from(s.as<const Element>()), size{s.rows, s.columns, s.rows, s.columns} {}
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, std::int64_t row, std::int64_t column) const {
    return load_widened(d, from.row(row) + column);
  }
  HWY_INLINE hn::Vec<One> word(std::int64_t row, std::int64_t column) const {
    return hn::Set(One(), static_cast<float>(from.row(row)[column]));
  }
};

// The readers of pairs take bfloat16, or floats that they round.
HWY_INLINE hn::Vec<One> pair_of(BFloat16 first, BFloat16 second) {
  const BFloat16 pair[] = {first, second};
  return hn::BitCast(One(), hn::Set(hn::RebindToUnsigned<One>(), std::bit_cast<std::uint32_t>(pair)));
}

template <class Element>
struct PairsInRows {
  Rows<const Element> from;
  Extent size;

  explicit PairsInRows(const Stored& s)
      : from(s.as<const Element>()), size{s.rows, (s.columns + 1) / 2, s.rows, s.columns / 2} {}
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, std::int64_t row, std::int64_t column) const {
    const Element* first = from.row(row) + 2 * column;
    if constexpr (std::is_same_v<Element, float>) {
      const hn::Repartition<hwy::bfloat16_t, D> halves;
      return hn::BitCast(d, hn::OrderedDemote2To(halves, hn::LoadU(d, first), hn::LoadU(d, first + hn::Lanes(d))));
    } else {
      return hn::BitCast(d, hn::LoadU(hn::Repartition<std::uint16_t, D>(), &first->bits));
    }
  }
  HWY_INLINE hn::Vec<One> word(std::int64_t row, std::int64_t column) const {
    const Element* first = from.row(row) + 2 * column;
    return pair_of(BFloat16(first[0]), column < size.whole_columns ? BFloat16(first[1]) : BFloat16(0.0F));
  }
};

template <class Element>
struct PairsInColumns {
  Rows<const Element> from;
  Extent size;

  explicit PairsInColumns(const Stored& s)
      : from(s.as<const Element>()), size{(s.rows + 1) / 2, s.columns, s.rows / 2, s.columns} {}
  template <class D>
  HWY_INLINE hn::Vec<D> load(D d, std::int64_t row, std::int64_t column) const {
    const auto first = low_halves(d, from.row(2 * row) + column);
    return hn::BitCast(d, hn::Or(first, hn::ShiftLeft<16>(low_halves(d, from.row(2 * row + 1) + column))));
  }
  HWY_INLINE hn::Vec<One> word(std::int64_t row, std::int64_t column) const {
    const Element* first = from.row(2 * row) + column;
    return pair_of(BFloat16(*first), row < size.whole_rows ? BFloat16(first[from.stride]) : BFloat16(0.0F));
  }

 private:
  template <class D>
  static HWY_INLINE auto low_halves(D d, const Element* first) {
    const hn::RebindToUnsigned<D> words;
    const hn::Rebind<std::uint16_t, D> halves;
    if constexpr (std::is_same_v<Element, float>) {
      const auto rounded = hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, D>(), hn::LoadU(d, first));
      return hn::PromoteTo(words, hn::BitCast(halves, rounded));
    } else {
      return hn::PromoteTo(words, hn::LoadU(halves, &first->bits));
    }
  }
};

template <class Reader>
void copy_words(const Reader from, Rows<float> to) {
  for (std::int64_t r = 0; r < from.size.rows; ++r) {
    const std::int64_t whole = r < from.size.whole_rows ? from.size.whole_columns : 0;
    std::int64_t c = 0;
    for (; c + kLanes<float> <= whole; c += kLanes<float>)
      hn::StoreU(from.load(Tag<float>(), r, c), Tag<float>(), to.row(r) + c);
    for (; c < from.size.columns; ++c) hn::StoreU(from.word(r, c), One(), to.row(r) + c);
  }
}

// With kSplits the words are pairs, whose halves are widened into two rows.
template <bool kSplits, class D>
HWY_INLINE void store_words(hn::Vec<D> words, D d, Rows<float> to, std::int64_t row, std::int64_t column) {
  if constexpr (kSplits) {
    const hn::RebindToUnsigned<D> bits;
    const auto pairs = hn::BitCast(bits, words);
    hn::StoreU(hn::BitCast(d, hn::ShiftLeft<16>(pairs)), d, to.row(2 * row) + column);
    hn::StoreU(hn::BitCast(d, hn::And(pairs, hn::Set(bits, 0xffff0000U))), d, to.row(2 * row + 1) + column);
  } else {
    hn::StoreU(words, d, to.row(row) + column);
  }
}

using Eight = hn::CappedTag<float, 8>;
constexpr std::int64_t kTileRows = hn::MaxLanes(Eight());

// Four words of a row, and of the row four below it if the vector has room: loads do the shuffles that cross halves.
template <class D, class Reader>
HWY_INLINE hn::Vec<D> load_quads(D d, const Reader& from, std::int64_t row, std::int64_t column) {
  if constexpr (hn::MaxLanes(D()) == 8) {
    return hn::Combine(d, from.load(hn::Half<D>(), row + 4, column), from.load(hn::Half<D>(), row, column));
  } else {
    return from.load(d, row, column);
  }
}

template <bool kSplits, class Reader>
HWY_INLINE void transpose_tile(const Reader& from, std::int64_t row, std::int64_t column, Rows<float> to) {
  const Eight d;
  const auto r0 = load_quads(d, from, row, column);
  const auto r1 = load_quads(d, from, row + 1, column);
  const auto r2 = load_quads(d, from, row + 2, column);
  const auto r3 = load_quads(d, from, row + 3, column);
  const auto low02 = hn::InterleaveLower(d, r0, r2);
  const auto low13 = hn::InterleaveLower(d, r1, r3);
  const auto high02 = hn::InterleaveUpper(d, r0, r2);
  const auto high13 = hn::InterleaveUpper(d, r1, r3);
  store_words<kSplits>(hn::InterleaveLower(d, low02, low13), d, to, column, row);
  store_words<kSplits>(hn::InterleaveUpper(d, low02, low13), d, to, column + 1, row);
  store_words<kSplits>(hn::InterleaveLower(d, high02, high13), d, to, column + 2, row);
  store_words<kSplits>(hn::InterleaveUpper(d, high02, high13), d, to, column + 3, row);
}

// It goes by squares of a cache line's words, so that each line that it reads or writes is used up at once.
template <bool kSplits, class Reader>
void transpose_words(const Reader from, Rows<float> to) {
  constexpr std::int64_t kLine = 16;
  const std::int64_t rows = from.size.whole_rows / kTileRows * kTileRows;
  const std::int64_t columns = from.size.whole_columns / 4 * 4;
  for (std::int64_t band = 0; band < rows; band += kLine) {
    for (std::int64_t line = 0; line < columns; line += kLine) {
      for (std::int64_t r = band; r < std::min(rows, band + kLine); r += kTileRows) {
        for (std::int64_t c = line; c < std::min(columns, line + kLine); c += 4)
          transpose_tile<kSplits>(from, r, c, to);
      }
    }
  }
  for (std::int64_t r = 0; r < from.size.rows; ++r) {
    for (std::int64_t c = r < rows ? columns : 0; c < from.size.columns; ++c)
      store_words<kSplits>(from.word(r, c), One(), to, c, r);
  }
}

template <class Reader>
void write_words(const Stored& from, bool transposes, Rows<float> to) {
  transposes ? transpose_words<false>(Reader(from), to) : copy_words(Reader(from), to);
}

void pack_words(const Stored& from, Pairing pairing, bool transposes, Rows<float> to) {
  if (pairing != Pairing::kNone && from.dtype == DType::kFloat32) {
    return pairing == Pairing::kInRows ? copy_words(PairsInRows<float>(from), to)
                                       : copy_words(PairsInColumns<float>(from), to);
  }
  if (pairing == Pairing::kInRows) return write_words<PairsInRows<BFloat16>>(from, transposes, to);
  if (pairing == Pairing::kInColumns) return write_words<PairsInColumns<BFloat16>>(from, transposes, to);
  if (from.dtype == DType::kFloat32) return write_words<Widened<float>>(from, transposes, to);
  if (from.dtype == DType::kFloat16) return write_words<Widened<Float16>>(from, transposes, to);
  // Transposing pairs takes half the shuffles of transposing their widened halves.
  transposes ? transpose_words<true>(PairsInRows<BFloat16>(from), to) : copy_words(Widened<BFloat16>(from), to);
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {

void pack(const Stored& from, Pairing pairing, bool transposes, Rows<float> to) {
  MESHGRAD_BEST(pack_words)(from, pairing, transposes, to);
}

void pack(const Stored& from, Pairing /*pairing*/, bool transposes, Rows<double> to) {
  if (transposes) return transpose(sizeof(double), from.rows, from.columns, from.data, from.stride, to.data, to.stride);
  for (std::int64_t r = 0; r < from.rows; ++r) std::memcpy(to.row(r), from.address(r), from.columns * sizeof(double));
}

}  // namespace meshgrad::kernels::cpu
#endif
