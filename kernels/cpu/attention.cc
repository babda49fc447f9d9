// Flash attention. A task is one key head of one sequence with all the query heads that read it, so no two threads add
// to the same gradient. It packs its keys and values once, and then goes through tiles of scores that stay in cache,
// while the next task's rows are prefetched.
#include "meshgrad/kernels/internal/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "meshgrad/kernels/cpu/attention_scores.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/random_runs.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/cpu/transpose.h"
#include "meshgrad/kernels/cpu/workspace.h"

namespace meshgrad::kernels::cpu {
namespace {

constexpr std::int64_t kTileQueries = 32;
constexpr std::int64_t kTileKeys = 128;
// With fewer queries than this, as in decoding, packing the keys would cost more than using them.
constexpr std::int64_t kQueriesWorthPacking = 4;

constexpr std::int64_t padded(std::int64_t count) { return ceil_div(count, kScorePadding) * kScorePadding; }

// Some positions of one head.
struct Span {
  std::int64_t batch;
  std::int64_t head;
  std::int64_t first;
  std::int64_t count;
};

std::int64_t offset_of(const Heads& heads, const Span& span) {
  return span.batch * heads.batch_stride() + span.first * heads.position_stride() + span.head * heads.head_stride() +
         heads.first();
}

template <class T>
Rows<T> in_place(const Heads& heads, const Span& span) {
  return {heads.tensor.data<T>() + offset_of(heads, span), heads.position_stride()};
}

Prefetcher prefetcher(const Heads& heads, const Span& span) {
  return {address_of(heads.tensor, offset_of(heads, span)), element_size(heads.tensor.dtype()), span.count,
          heads.size(), heads.position_stride()};
}

template <class T>
Rows<T> pack(const Heads& heads, const Span& span, Rows<T> to) {
  if (!is_narrow(heads.tensor.dtype())) {
    scale_rows<T>(span.count, heads.size(), in_place<T>(heads, span), nullptr, to);
  } else if constexpr (std::is_same_v<T, float>) {
    for (std::int64_t r = 0, at = offset_of(heads, span); r < span.count; ++r, at += heads.position_stride()) {
      widen(heads.tensor.dtype(), address_of(heads.tensor, at), to.row(r), heads.size());
    }
  }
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
    for (std::int64_t r = 0, at = offset_of(heads, span); r < span.count; ++r, at += heads.position_stride()) {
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

// One head's keys or values, transposed a tile at a time: [tiles, size, kTileKeys].
template <class T>
class Transposed {
 public:
  Transposed(Arena<T>& arena, std::int64_t positions, std::int64_t size)
      : size_(size), tiles_(arena.take(ceil_div(positions, kTileKeys) * size, std::min(positions, kTileKeys))) {}

  void fill(Rows<T> from, std::int64_t positions) {
    for (std::int64_t first = 0; first < positions; first += kTileKeys) {
      const std::int64_t count = std::min(kTileKeys, positions - first);
      transpose(sizeof(T), count, size_, from.row(first), from.stride, tile(first).data, tiles_.stride);
      // Products run over the padding, where a leftover subnormal could slow them.
      for (std::int64_t r = 0; r < size_; ++r)
        std::fill(tile(first).row(r) + count, tile(first).row(r) + padded(count), T(0));
    }
  }
  Rows<T> tile(std::int64_t first_key) const { return tiles_.from(first_key / kTileKeys * size_); }

 private:
  std::int64_t size_;
  Rows<T> tiles_;
};

// What both directions know about a tile: which keys its queries see, their mask and their dropout.
template <class T>
class Tiles {
 public:
  Tiles(const Attention& attention, Arena<T>& arena)
      : a_(attention),
        mask_(attention.mask),
        scores_(arena.take(kTileQueries, std::min(kTileKeys, a_.k.positions()))),
        mask_tile_(arena.take(a_.mask.defined() ? kTileQueries : 0, kTileKeys)) {}

  // The keys that any of these queries sees are those before this.
  std::int64_t keys_seen(const Span& queries) const {
    if (!a_.causal) return a_.k.positions();
    return std::clamp<std::int64_t>(queries.first + queries.count + a_.query_offset, 0, a_.k.positions());
  }

  ScoreTile<T> tile(const Span& queries, std::int64_t first_key) {
    ScoreTile<T> tile{.queries = queries.count,
                      .keys = std::min(kTileKeys, keys_seen(queries) - first_key),
                      .seen = a_.causal ? queries.first + a_.query_offset + 1 - first_key : kTileKeys,
                      .scale = static_cast<T>(a_.scale),
                      .scores = scores_};
    if (a_.mask.defined()) tile.mask = load_mask(queries, first_key, tile.keys);
    return tile;
  }

  void drop(const Span& queries, std::int64_t first_key, std::int64_t keys, Rows<T> rows) const {
    if (a_.dropout == 0) return;
    const Shape& shape = a_.draw.shape;
    const Shape& offset = a_.draw.offset;
    const std::int64_t head = (offset[0] + queries.batch) * shape[1] + offset[1] + queries.head;
    for (std::int64_t r = 0; r < queries.count; ++r) {
      const std::int64_t global = (head * shape[2] + offset[2] + queries.first + r) * shape[3] + offset[3] + first_key;
      dropout_run<T>(a_.draw.key, global, keys, a_.dropout, rows.row(r), rows.row(r));
    }
  }

 private:
  Rows<T> load_mask(const Span& queries, std::int64_t first_key, std::int64_t keys) {
    const Shape& shape = a_.mask.shape();
    const std::int64_t head = queries.batch % shape[0] * shape[1] + queries.head % shape[1];
    const std::int64_t rows = shape[2] == 1 ? 1 : queries.count;
    for (std::int64_t r = 0; r < rows; ++r) {
      const std::int64_t start = (head * shape[2] + (queries.first + r) % shape[2]) * shape[3];
      if (shape[3] == 1) {
        std::fill_n(mask_tile_.row(r), keys, *mask_.read(start, 1));
      } else {
        std::copy_n(mask_.read(start + first_key, keys), keys, mask_tile_.row(r));
      }
    }
    return {mask_tile_.data, rows == 1 ? 0 : mask_tile_.stride};
  }

  const Attention& a_;
  Staged<T> mask_;
  Rows<T> scores_;
  Rows<T> mask_tile_;
};

// Calls `body(queries)` for each tile's worth of the queries that read a key head.
template <class Body>
void for_each_query_span(const Attention& a, const Span& keys, const Body& body) {
  const std::int64_t group = a.q.heads() / a.k.heads();
  for (std::int64_t head = keys.head * group; head < (keys.head + 1) * group; ++head) {
    for (std::int64_t first = 0; first < a.q.positions(); first += kTileQueries) {
      body(Span{keys.batch, head, first, std::min(kTileQueries, a.q.positions() - first)});
    }
  }
}

// The queries of the first head that reads some keys, at as many positions.
Span first_queries(const Attention& a, const Span& keys) {
  return {keys.batch, keys.head * (a.q.heads() / a.k.heads()), 0, std::min(keys.count, a.q.positions())};
}

std::int64_t lse_offset(const Attention& a, const Span& queries) {
  return (queries.batch * a.q.heads() + queries.head) * a.q.positions() + queries.first;
}

template <class T>
class Forward {
 public:
  Forward(const Attention& attention, Arena<T>& arena, const Heads& out, Out lse)
      : a_(attention),
        out_(out),
        lse_(lse.data<T>()),
        packs_(a_.q.positions() >= kQueriesWorthPacking),
        tiles_(a_, arena),
        k_buffer_(arena.take(is_narrow(a_.k.tensor.dtype()) ? a_.k.positions() : 0, a_.k.size())),
        v_buffer_(arena.take(packs_ || is_narrow(a_.v.tensor.dtype()) ? a_.v.positions() : 0, a_.v.size())),
        k_transposed_(arena, packs_ ? a_.k.positions() : 0, a_.k.size()),
        q_buffer_(arena.take(kTileQueries, a_.q.size())),
        sums_(arena.take(kTileQueries, a_.v.size())) {}

  void run(const Span& keys, const Span& next) {
    const Span queries = first_queries(a_, next);
    upcoming_ = {prefetcher(a_.k, next), prefetcher(a_.v, next), prefetcher(a_.q, queries), prefetcher(out_, queries)};
    k_ = readable(a_.k, keys, k_buffer_);
    v_ = packs_ ? pack(a_.v, keys, v_buffer_) : readable(a_.v, keys, v_buffer_);
    if (packs_) k_transposed_.fill(k_, keys.count);
    for_each_query_span(a_, keys, [this](const Span& queries) { attend(queries); });
  }

 private:
  void attend(const Span& queries) {
    const Rows<T> q = pack(a_.q, queries, q_buffer_);
    T maxima[kTileQueries];
    T totals[kTileQueries] = {};
    T factors[kTileQueries] = {};
    std::fill_n(maxima, kTileQueries, -std::numeric_limits<T>::infinity());
    const std::int64_t seen = tiles_.keys_seen(queries);
    if (seen == 0) std::fill_n(sums_.data, queries.count * sums_.stride, T(0));
    for (std::int64_t key = 0; key < seen; key += kTileKeys) {
      const ScoreTile<T> tile = tiles_.tile(queries, key);
      if (packs_) {
        multiply<T>({queries.count, a_.q.size(), padded(tile.keys), q, false, k_transposed_.tile(key), tile.scores},
                    upcoming_);
      } else {
        multiply_by_dots<T>({queries.count, a_.q.size(), tile.keys, q, false, k_.from(key), tile.scores});
      }
      exponentiate_scores(tile, maxima, totals, factors);
      tiles_.drop(queries, key, tile.keys, tile.scores);
      if (key > 0) scale_rows<T>(queries.count, a_.v.size(), sums_, factors, sums_);
      multiply<T>(
          {queries.count, tile.keys, a_.v.size(), tile.scores, false, v_.from(key), sums_, key > 0 ? sums_ : Rows<T>{}},
          upcoming_);
    }
    T* lse = lse_ + lse_offset(a_, queries);
    for (std::int64_t r = 0; r < queries.count; ++r) {
      lse[r] = maxima[r] + std::log(totals[r]);
      factors[r] = totals[r] == 0 ? 0 : 1 / totals[r];
    }
    unpack<T>(sums_, factors, out_, queries);
  }

  const Attention& a_;
  const Heads& out_;
  T* lse_;
  bool packs_;
  Tiles<T> tiles_;
  Rows<T> k_buffer_;
  Rows<T> v_buffer_;
  Transposed<T> k_transposed_;
  Rows<T> q_buffer_;
  Rows<T> sums_;
  Rows<T> k_;
  Rows<T> v_;
  std::array<Prefetcher, 4> upcoming_;
};

struct Gradients {
  Heads g;
  Heads out;
  In lse;
  const Heads& dq;
  const Heads& dk;
  const Heads& dv;
};

template <class T>
class Backward {
 public:
  Backward(const Attention& attention, Arena<T>& arena, const Gradients& gradients)
      : a_(attention),
        gradients_(gradients),
        tiles_(a_, arena),
        k_(arena.take(a_.k.positions(), a_.k.size())),
        dk_(arena.take(a_.k.positions(), a_.k.size())),
        dv_(arena.take(a_.v.positions(), a_.v.size())),
        k_transposed_(arena, a_.k.positions(), a_.k.size()),
        v_transposed_(arena, a_.v.positions(), a_.v.size()),
        q_(arena.take(kTileQueries, a_.q.size())),
        dq_(arena.take(kTileQueries, a_.q.size())),
        g_(arena.take(kTileQueries, a_.v.size())),
        out_buffer_(arena.take(kTileQueries, a_.v.size())),
        ds_(arena.take(kTileQueries, std::min(kTileKeys, a_.k.positions()))) {}

  void run(const Span& keys, const Span& next) {
    const Span queries = first_queries(a_, next);
    upcoming_ = {prefetcher(a_.k, next),
                 prefetcher(a_.v, next),
                 prefetcher(a_.q, queries),
                 prefetcher(gradients_.g, queries),
                 prefetcher(gradients_.out, queries),
                 prefetcher(gradients_.dq, queries),
                 prefetcher(gradients_.dk, keys),
                 prefetcher(gradients_.dv, keys)};
    k_transposed_.fill(pack(a_.k, keys, k_), keys.count);
    v_transposed_.fill(pack(a_.v, keys, dv_), keys.count);
    std::fill_n(dk_.data, keys.count * dk_.stride, T(0));
    std::fill_n(dv_.data, keys.count * dv_.stride, T(0));
    for_each_query_span(a_, keys, [this](const Span& queries) { add_gradients_of(queries); });
    unpack<T>(dk_, nullptr, gradients_.dk, keys);
    unpack<T>(dv_, nullptr, gradients_.dv, keys);
  }

 private:
  void add_gradients_of(const Span& queries) {
    const std::int64_t count = queries.count;
    const std::int64_t size = a_.q.size();
    const std::int64_t v_size = a_.v.size();
    pack(a_.q, queries, q_);
    pack(gradients_.g, queries, g_);
    T deltas[kTileQueries];
    dot_rows<T>(count, v_size, g_, readable(gradients_.out, queries, out_buffer_), deltas);
    const T* lse = gradients_.lse.template data<T>() + lse_offset(a_, queries);
    const std::int64_t seen = tiles_.keys_seen(queries);
    if (seen == 0) std::fill_n(dq_.data, count * dq_.stride, T(0));
    for (std::int64_t key = 0; key < seen; key += kTileKeys) {
      const ScoreTile<T> tile = tiles_.tile(queries, key);
      multiply<T>({count, size, padded(tile.keys), q_, false, k_transposed_.tile(key), tile.scores}, upcoming_);
      multiply<T>({count, v_size, padded(tile.keys), g_, false, v_transposed_.tile(key), ds_}, upcoming_);
      tiles_.drop(queries, key, tile.keys, ds_);
      differentiate_scores(tile, lse, deltas, ds_);
      tiles_.drop(queries, key, tile.keys, tile.scores);
      multiply<T>({tile.keys, count, v_size, tile.scores, true, g_, dv_.from(key), dv_.from(key)}, upcoming_);
      multiply<T>({tile.keys, count, size, ds_, true, q_, dk_.from(key), dk_.from(key)}, upcoming_);
      multiply<T>({count, tile.keys, size, ds_, false, k_.from(key), dq_, key > 0 ? dq_ : Rows<T>{}}, upcoming_);
    }
    unpack<T>(dq_, nullptr, gradients_.dq, queries);
  }

  const Attention& a_;
  const Gradients& gradients_;
  Tiles<T> tiles_;
  Rows<T> k_;
  Rows<T> dk_;
  Rows<T> dv_;
  Transposed<T> k_transposed_;
  Transposed<T> v_transposed_;
  Rows<T> q_;
  Rows<T> dq_;
  Rows<T> g_;
  Rows<T> out_buffer_;
  Rows<T> ds_;
  std::array<Prefetcher, 8> upcoming_;
};

// Gives each thread one Worker with its own scratch memory, and a range of the tasks.
template <template <class> class Worker, class T, class... Args>
void run_tasks(const Attention& a, const Args&... args) {
  const std::int64_t heads = a.k.heads();
  const std::int64_t tasks = a.k.batch() * heads;
  if (tasks == 0) return;
  const std::int64_t cost = (a.q.positions() / 8 + 2) * a.k.positions() * a.k.size();
  const int threads = threads_for(tasks, cost);
  Arena<T> measure;
  const Worker<T> measured(a, measure, args...);
  T* const scratch = workspace_of<T>(threads * measure.used());
  parallel_for(threads, cost * tasks, [&](std::int64_t first, std::int64_t last) {
    Arena<T> arena(scratch + first * measure.used());
    Worker<T> worker(a, arena, args...);
    const std::int64_t end = tasks * last / threads;
    const auto keys = [&](std::int64_t task) {
      return task < end ? Span{task / heads, task % heads, 0, a.k.positions()} : Span{};
    };
    for (std::int64_t task = tasks * first / threads; task < end; ++task) worker.run(keys(task), keys(task + 1));
  });
}

void attention_on_cpu(const Attention& a, Out out, Out lse) {
  visit_wide(out.dtype(), [&]<class T>() { run_tasks<Forward, T>(a, Heads{out}, lse); });
}

void attention_grad_on_cpu(const Attention& a, In g, In out, In lse, const Heads& dq, const Heads& dk,
                           const Heads& dv) {
  visit_wide(out.dtype(), [&]<class T>() { run_tasks<Backward, T>(a, Gradients{{g}, {out}, lse, dq, dk, dv}); });
}

const bool kAdded = attention.implement(Device::kCpu, attention_on_cpu) &&
                    attention_grad.implement(Device::kCpu, attention_grad_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
