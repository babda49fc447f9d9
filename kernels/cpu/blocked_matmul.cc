// A block of a is packed to stay in the second-level cache, and meets each panel of b in turn. A panel is packed a
// strip at a time, which is as wide as the tile of the result that the registers hold. A long sum takes several passes,
// each with a block of its own. Meanwhile what comes next is prefetched, because in training weights and their
// gradients come from main memory.
#include "meshgrad/kernels/cpu/blocked_matmul.h"

#include <algorithm>

#include "meshgrad/kernels/cpu/packing.h"
#include "meshgrad/kernels/cpu/pair_targets.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/cpu/workspace.h"

#ifndef MESHGRAD_KERNELS_CPU_BLOCKED_MATMUL_CC
#define MESHGRAD_KERNELS_CPU_BLOCKED_MATMUL_CC
namespace meshgrad::kernels::cpu {
namespace {

constexpr std::int64_t kTileRows = 6;
constexpr std::int64_t kBlockRows = 44 * kTileRows;
constexpr std::int64_t kPanelColumns = 64;
// The most words of a row of a block. The CPUs that multiply pairs have a larger cache.
template <bool kPairs>
constexpr std::int64_t kDepth = kPairs ? 384 : 288;
// An odd count of cache lines, so that the rows of a tile fall in different cache sets.
template <bool kPairs>
constexpr std::int64_t kBlockStride = kDepth<kPairs> + 16;
// So that a wide result is still in the last-level cache when the next pass adds to it.
constexpr std::int64_t kPanelsAtOnce = 64;
// The same for the float32 sums of a 16-bit result, which are scratch memory.
constexpr std::int64_t kPanelsOfSums = 16;
// The next block of a is prefetched during this many last panels.
constexpr std::int64_t kPanelsBeforeBlock = 4;

// Where an operand is, and which way round.
struct Operand {
  Stored stored;
  bool is_transposed;

  // In the product's terms, in which a is [m, k] and b is [k, n].
  Stored part(std::int64_t row, std::int64_t column, std::int64_t rows, std::int64_t columns) const {
    return is_transposed ? stored.part(column, row, columns, rows) : stored.part(row, column, rows, columns);
  }
};

// A run of panels in one block of the result's rows, which one thread computes. The operands start at its corner.
template <class T>
struct Share {
  Operand a;
  Operand b;
  const T* bias;
  Stored c;
  bool adds;
  std::int64_t k;
  std::int64_t pass;  // the elements of k in each
  // What the thread's next share starts with.
  Prefetcher later_a;
  Prefetcher later_b;
  // The thread's scratch memory.
  T* block;
  T* strip;
  T* sums;
};

struct Upcoming {
  Prefetcher a;
  Prefetcher b;
  Prefetcher c;
};

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/blocked_matmul.cc"
#include "meshgrad/kernels/cpu/product_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
constexpr std::int64_t kStripColumns = kTileVectors * kLanes<T>;

HWY_INLINE void store_rounded(Vec<float> first, Vec<float> second, hwy::bfloat16_t* to) {
  const hn::Repartition<hwy::bfloat16_t, Tag<float>> halves;
  hn::StoreU(hn::OrderedDemote2To(halves, first, second), halves, to);
}

// c = a b + start for one whole tile of packed operands. If there is a `rounded`, the result goes there instead.
template <bool kPairs, class T>
HWY_INLINE void multiply_tile(const T* a, const T* b, std::int64_t depth, Rows<const T> start, Rows<T> c,
                              Rows<hwy::bfloat16_t> rounded, Upcoming& upcoming) {
  constexpr int kRound = 8;
  const Tag<T> d;
  Vec<T> sums[kTileRows * kTileVectors];
  const auto place = [](auto rows, int i) { return rows.row(i / kTileVectors) + i % kTileVectors * kLanes<T>; };
#pragma GCC unroll 24
  for (Vec<T>& sum : sums) sum = hn::Zero(d);
  const auto add_outer_product = [&]() MESHGRAD_VECTOR_BODY {
    Vec<T> b_row[kTileVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kTileVectors; ++v) b_row[v] = hn::Load(d, b + v * kLanes<T>);
#pragma GCC unroll 24
    for (int i = 0; i < kTileRows * kTileVectors; ++i) {
      const Vec<T> factor = splat(a[i / kTileVectors * kBlockStride<kPairs>]);
      sums[i] = multiply_add<kPairs>(factor, b_row[i % kTileVectors], sums[i]);
    }
    ++a;
    b += kStripColumns<T>;
  };
  for (std::int64_t round = 0; round < depth / kRound; ++round) {
    // A few prefetches at a time: a burst would hold up the loads of the operands.
    upcoming.a.step();
    upcoming.b.step();
    upcoming.c.step();
    if (round < kTileRows) {
      for (std::int64_t i = 0; i < kStripColumns<T>; i += kCacheLine / sizeof(T))
        __builtin_prefetch(c.row(round) + i, 1);
    }
#pragma GCC unroll 8
    for (int k = 0; k < kRound; ++k) add_outer_product();
  }
#pragma GCC unroll 1
  for (int k = 0; k < depth % kRound; ++k) add_outer_product();
  if (start.data != nullptr) {
#pragma GCC unroll 24
    for (int i = 0; i < kTileRows * kTileVectors; ++i) sums[i] = hn::Add(sums[i], hn::LoadU(d, place(start, i)));
  }
  if constexpr (std::is_same_v<T, float>) {
    if (rounded.data != nullptr) {
#pragma GCC unroll 12
      for (int i = 0; i < kTileRows * kTileVectors; i += 2) store_rounded(sums[i], sums[i + 1], place(rounded, i));
      return;
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * kTileVectors; ++i) hn::StoreU(sums[i], d, place(c, i));
}

// `narrow_out` is empty unless this is the last pass for a 16-bit result, and then strip.c is only scratch memory.
template <bool kPairs, class T>
HWY_NOINLINE void multiply_strip(TileProduct<T> strip, const Stored& narrow_out, Upcoming& upcoming) {
  const bool tiles_round = narrow_out.dtype == DType::kBFloat16;
  const Rows<T> sums = strip.c;
  std::int64_t row = 0;
  // Eight rows are left to go as four and four.
  for (; strip.m >= kTileRows && strip.m != 8 && strip.n == kStripColumns<T>; strip.m -= kTileRows, row += kTileRows) {
    multiply_tile<kPairs>(strip.a.data, strip.b.data, strip.k, strip.start, strip.c,
                          tiles_round ? narrow_out.as<hwy::bfloat16_t>().from(row) : Rows<hwy::bfloat16_t>(), upcoming);
    strip.a = strip.a.from(kTileRows);
    strip.c = strip.c.from(kTileRows);
    strip.start = strip.start.from(kTileRows);
  }
  if constexpr (kPairs) {
    if (strip.m > 0) multiply_pairs(strip, {&upcoming.b, 1});
  } else {
    if (strip.m > 0) multiply(strip, {&upcoming.b, 1});
  }
  if constexpr (std::is_same_v<T, float>) {
    for (std::int64_t r = tiles_round ? row : 0; r < narrow_out.rows; ++r)
      narrow(sums.row(r), narrow_out.dtype, narrow_out.address(r), strip.n);
  }
}

// Adds the product of the packed block with a panel of b, which starts at (k, column), to the result.
template <bool kPairs, class T>
void multiply_panel(const Share<T>& share, std::int64_t k, std::int64_t column, Upcoming& upcoming) {
  const std::int64_t depth = std::min(share.pass, share.k - k);
  const Stored out = share.c.part(0, column, share.c.rows, std::min(kPanelColumns, share.c.columns - column));
  Rows<T> sums = out.as<T>();
  if (is_narrow(out.dtype)) {
    // With one pass, a panel's sums are not needed again, and the next panel takes their place in the cache.
    sums = {share.sums + (share.pass < share.k ? column * out.rows : 0), kPanelColumns};
    if (k == 0 && share.adds) pack(out, Pairing::kNone, false, sums);
  }
  const bool rounds = is_narrow(out.dtype) && k + depth == share.k;
  const Pairing pairing = !kPairs ? Pairing::kNone : share.b.is_transposed ? Pairing::kInRows : Pairing::kInColumns;
  for (std::int64_t first = 0; first < out.columns; first += kStripColumns<T>) {
    const std::int64_t columns = std::min(kStripColumns<T>, out.columns - first);
    const Rows<T> strip{share.strip, kStripColumns<T>};
    pack(share.b.part(k, column + first, depth, columns), pairing, share.b.is_transposed, strip);
    const Rows<T> c = sums.from(0, first);
    const Rows<const T> bias{share.bias == nullptr ? nullptr : share.bias + column + first, 0};
    multiply_strip<kPairs, T>({.m = out.rows,
                               .k = kPairs ? ceil_div(depth, 2) : depth,
                               .n = columns,
                               .a = {share.block, kBlockStride<kPairs>},
                               .b = strip,
                               .c = c,
                               .start = k == 0 && !share.adds ? bias : c},
                              rounds ? out.part(0, first, out.rows, columns) : Stored(), upcoming);
  }
}

// Says what to prefetch while the panel at (k, column) is multiplied.
template <class T>
void look_ahead(const Share<T>& share, std::int64_t k, std::int64_t column, Upcoming& upcoming) {
  const auto depth_at = [&](std::int64_t first) { return std::min(share.pass, share.k - first); };
  const auto width_at = [&](std::int64_t first) { return std::min(kPanelColumns, share.c.columns - first); };
  const std::int64_t rows = share.c.rows;
  const std::int64_t next_k = k + share.pass;
  const std::int64_t next_column = column + kPanelColumns;
  const bool is_last_pass = next_k >= share.k;
  const bool is_last_panel = next_column >= share.c.columns;
  if (column ==
      std::max<std::int64_t>(0, ceil_div(share.c.columns, kPanelColumns) - kPanelsBeforeBlock) * kPanelColumns)
    upcoming.a = is_last_pass ? share.later_a : share.a.part(0, next_k, rows, depth_at(next_k)).prefetcher();
  if (!is_last_panel) {
    upcoming.b = share.b.part(k, next_column, depth_at(k), width_at(next_column)).prefetcher();
  } else {
    upcoming.b = is_last_pass ? share.later_b : share.b.part(next_k, 0, depth_at(next_k), width_at(0)).prefetcher();
  }
  if (is_narrow(share.c.dtype)) {
    if (is_last_pass) upcoming.c = share.c.part(0, column, rows, width_at(column)).prefetcher();
  } else if (k == 0 && !is_last_panel) {
    upcoming.c = share.c.part(0, next_column, rows, width_at(next_column)).prefetcher();
  }
}

template <bool kPairs, class T>
void multiply_share(const Share<T>& share) {
  const Pairing pairing = !kPairs ? Pairing::kNone : share.a.is_transposed ? Pairing::kInColumns : Pairing::kInRows;
  for (std::int64_t k = 0; k < share.k; k += share.pass) {
    pack(share.a.part(0, k, share.c.rows, std::min(share.pass, share.k - k)), pairing, share.a.is_transposed,
         Rows<T>{share.block, kBlockStride<kPairs>});
    Upcoming upcoming;
    for (std::int64_t column = 0; column < share.c.columns; column += kPanelColumns) {
      look_ahead(share, k, column, upcoming);
      multiply_panel<kPairs>(share, k, column, upcoming);
    }
  }
}

template <class T>
void multiply_elements(const Share<T>& share) {
  multiply_share<false>(share);
}

void multiply_in_pairs(const Share<float>& share) { multiply_share<true>(share); }

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

// The size of about equal parts of `count`: a multiple of `unit`, and at most `most`, which is one too.
std::int64_t even_part(std::int64_t count, std::int64_t most, std::int64_t unit) {
  return ceil_div(ceil_div(count, ceil_div(count, most)), unit) * unit;
}

// A task is one panel of one block of one matrix of the batch. Each thread takes a range of them.
template <class T, bool kPairs>
class Tasks {
 public:
  Tasks(const Product& product, In a, In b, In bias, Out out)
      : p_(product), a_(a), b_(b), bias_(widened(bias)), out_(out) {}

  void run(void (*multiply)(const Share<T>&)) const {
    const std::int64_t tasks = p_.batch * blocks_ * panels_;
    const std::int64_t cost = block_rows_ * p_.k * std::min(p_.n, kPanelColumns) / 8;
    const int threads = threads_for(tasks, cost);
    const std::int64_t block_size = block_rows_ * kBlockStride<kPairs>;
    const std::int64_t strip_size = kDepth<kPairs> * kPanelColumns;
    const std::int64_t panels_of_sums = !is_narrow(out_.dtype()) ? 0 : pass_ < p_.k ? at_once_ : 1;
    const std::int64_t each = block_size + strip_size + panels_of_sums * block_rows_ * kPanelColumns;
    T* const scratch = workspace_of<T>(threads * each);
    parallel_for(threads, cost * tasks, [&](std::int64_t first, std::int64_t last) {
      const std::int64_t end = tasks * last / threads;
      for (std::int64_t task = tasks * first / threads; task < end;) {
        Share<T> share = share_at(task, end);
        task += ceil_div(share.c.columns, kPanelColumns);
        if (task < end) {
          const Share<T> next = share_at(task, end);
          const std::int64_t depth = std::min(pass_, p_.k);
          share.later_a = next.a.part(0, 0, next.c.rows, depth).prefetcher();
          share.later_b = next.b.part(0, 0, depth, std::min(kPanelColumns, next.c.columns)).prefetcher();
        }
        share.block = scratch + first * each;
        share.strip = share.block + block_size;
        share.sums = share.strip + strip_size;
        multiply(share);
      }
    });
  }

 private:
  // As many tasks from this one on as go together.
  Share<T> share_at(std::int64_t task, std::int64_t end) const {
    const std::int64_t i = task / panels_ / blocks_;
    const std::int64_t row = task / panels_ % blocks_ * block_rows_;
    const std::int64_t column = task % panels_ * kPanelColumns;
    const std::int64_t rows = std::min(block_rows_, p_.m - row);
    const std::int64_t columns = std::min(p_.n - column, std::min(end - task, at_once_) * kPanelColumns);
    const auto matrix = [i](In tensor, std::int64_t height, std::int64_t width, bool is_transposed) {
      if (is_transposed) std::swap(height, width);
      return Operand{{address_of(tensor, i * height * width), tensor.dtype(), height, width, width}, is_transposed};
    };
    return {.a = {matrix(a_, p_.m, p_.k, p_.transpose_a).part(row, 0, rows, p_.k), p_.transpose_a},
            .b = {matrix(b_, p_.k, p_.n, p_.transpose_b).part(0, column, p_.k, columns), p_.transpose_b},
            .bias = bias_.defined() ? bias_.data<T>() + column : nullptr,
            .c = matrix(out_, p_.m, p_.n, false).part(row, column, rows, columns),
            .adds = p_.adds,
            .k = p_.k,
            .pass = pass_};
  }

  const Product& p_;
  In a_;
  In b_;
  DenseTensor bias_;
  Out out_;
  std::int64_t block_rows_ = even_part(p_.m, kBlockRows, kTileRows);
  std::int64_t blocks_ = ceil_div(p_.m, block_rows_);
  std::int64_t panels_ = ceil_div(p_.n, kPanelColumns);
  std::int64_t pass_ = even_part(p_.k, (kPairs ? 2 : 1) * kDepth<kPairs>, 32);
  std::int64_t at_once_ =
      even_part(panels_, is_narrow(out_.dtype()) && pass_ < p_.k ? kPanelsOfSums : kPanelsAtOnce, 1);
};

}  // namespace

void blocked_matmul(const Product& product, In a, In b, In bias, Out out, bool in_pairs) {
  if (in_pairs) return Tasks<float, true>(product, a, b, bias, out).run(MESHGRAD_BEST(multiply_in_pairs));
  visit_wide(out.dtype(), [&]<class T>() {
    Tasks<T, false>(product, a, b, bias, out).run(MESHGRAD_BEST_FOR(T, multiply_elements));
  });
}

}  // namespace meshgrad::kernels::cpu
#endif
