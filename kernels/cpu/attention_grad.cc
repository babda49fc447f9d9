// Flash attention's backward pass, which computes the scores again. A task has all the query heads that read its keys,
// so no two threads add to the same gradient.
#include <array>

#include "meshgrad/kernels/cpu/attention_tasks.h"

namespace meshgrad::kernels::cpu {
namespace {

struct Gradients {
  Heads g;
  Heads out;
  const Statistics& statistics;
  const Heads& dq;
  const Heads& dk;
  const Heads& dv;
};

template <class T>
class Backward {
 public:
  Backward(const Attention& attention, const Schedule& schedule, Arena<T>& arena, const Gradients& gradients)
      : a_(attention),
        gradients_(gradients),
        packs_(schedule.packs_keys),
        multiply_(a_.q.tensor.dtype(), packs_),
        tiles_(a_, schedule, arena),
        k_(arena.take(multiply_.words(schedule.most_keys), a_.k.size())),
        dk_(arena.take(schedule.most_keys, a_.k.size())),
        dv_(arena.take(schedule.most_keys, a_.v.size())),
        k_transposed_(arena, packs_ ? schedule.most_keys : 0, multiply_.words(a_.k.size())),
        v_transposed_(arena, packs_ ? schedule.most_keys : 0, multiply_.words(a_.v.size())),
        v_buffer_(arena.take(packs_ ? 0 : kTileKeys, a_.v.size())),
        q_(arena.take(kTileQueries, a_.q.size())),
        dq_(arena.take(kTileQueries, a_.q.size())),
        g_(arena.take(kTileQueries, a_.v.size())),
        out_buffer_(arena.take(kTileQueries, a_.v.size())),
        ds_(arena.take(kTileQueries, std::min(kTileKeys, schedule.most_keys))),
        q_down_(multiply_.in_pairs() ? arena.take(kTileQueries / 2, a_.q.size()) : q_),
        g_down_(multiply_.in_pairs() ? arena.take(kTileQueries / 2, a_.v.size()) : g_),
        pairs_(arena.take(multiply_.in_pairs() ? kTileQueries : 0, kTileKeys)) {}

  void run(const Task& task, const Task& next) {
    const Span keys = task.keys();
    const Span queries = next.first_queries();
    upcoming_ = {prefetcher(a_.k, next.keys()),       prefetcher(a_.v, next.keys()),
                 prefetcher(a_.q, queries),           prefetcher(gradients_.g, queries),
                 prefetcher(gradients_.out, queries), prefetcher(gradients_.dq, queries),
                 prefetcher(gradients_.dk, keys),     prefetcher(gradients_.dv, keys)};
    pack(a_.k, keys, k_, multiply_.down_columns());
    if (packs_) {
      k_transposed_.fill(stored(a_.k, keys), multiply_.along_rows());
      v_transposed_.fill(stored(a_.v, keys), multiply_.along_rows());
    }
    std::fill_n(dk_.data, keys.count * dk_.stride, T(0));
    std::fill_n(dv_.data, keys.count * dv_.stride, T(0));
    tiles_.for_each_span(task, [&](const Span& span) { add_gradients_of(task, span); });
    unpack<T>(dk_, nullptr, gradients_.dk, keys);
    unpack<T>(dv_, nullptr, gradients_.dv, keys);
  }

 private:
  void add_gradients_of(const Task& task, const Span& queries) {
    const std::int64_t count = queries.count;
    const std::int64_t size = a_.q.size();
    const std::int64_t v_size = a_.v.size();
    T deltas[kTileQueries];
    T lse[kTileQueries];
    T remainders[kTileQueries] = {};
    dot_rows<T>(count, v_size, pack(gradients_.g, queries, g_), readable(gradients_.out, queries, out_buffer_), deltas);
    pack(a_.q, queries, q_, multiply_.along_rows());
    if (multiply_.in_pairs()) {
      pack(gradients_.g, queries, g_, Pairing::kInRows);
      pack(gradients_.g, queries, g_down_, Pairing::kInColumns);
      pack(a_.q, queries, q_down_, Pairing::kInColumns);
    }
    load(gradients_.statistics.lse, queries, lse);
    load(gradients_.statistics.remainder, queries, remainders);
    Rows<T> earlier;
    tiles_.for_each_tile(task.block, queries, [&](const ScoreTile<T>& tile, std::int64_t key) {
      const Span keys{queries.batch, task.key_head, task.block.keys.first + key, tile.keys};
      // The scores must round as they did in the forward pass, so they come from the same kind of product.
      if (packs_) {
        multiply_({count, size, padded(tile.keys), q_, false, k_transposed_.tile(key), tile.scores}, upcoming_);
        multiply_({count, v_size, padded(tile.keys), g_, false, v_transposed_.tile(key), ds_}, upcoming_);
      } else {
        multiply_by_dots<T>({count, size, tile.keys, q_, false, k_.from(key), tile.scores});
        multiply_by_dots<T>({count, v_size, tile.keys, g_, false, readable(a_.v, keys, v_buffer_), ds_});
      }
      tiles_.drop(queries, keys.first, tile.keys, ds_);
      differentiate_scores(tile, lse, remainders, deltas, ds_);
      tiles_.drop(queries, keys.first, tile.keys, tile.scores);
      const auto operand = [&](Rows<T> rows, Pairing pairing) {
        return multiply_.operand(rows, count, tile.keys, pairing, pairs_);
      };
      const Rows<T> dk = dk_.from(key);
      const Rows<T> dv = dv_.from(key);
      const Rows<T> k = k_.from(multiply_.words(key));
      multiply_({tile.keys, count, v_size, operand(tile.scores, Pairing::kInColumns), true, g_down_, dv, dv},
                upcoming_);
      multiply_({tile.keys, count, size, operand(ds_, Pairing::kInColumns), true, q_down_, dk, dk}, upcoming_);
      multiply_({count, tile.keys, size, operand(ds_, Pairing::kInRows), false, k, dq_, earlier}, upcoming_);
      earlier = dq_;
    });
    if (earlier.data == nullptr) std::fill_n(dq_.data, count * dq_.stride, T(0));
    unpack<T>(dq_, nullptr, gradients_.dq, queries);
  }

  void load(In statistic, const Span& queries, T* to) const {
    if (!statistic.defined()) return;
    const T* values = statistic.data<T>();
    for (std::int64_t r = 0; r < queries.count; ++r) to[r] = values[statistics_offset(a_, queries, r)];
  }

  const Attention& a_;
  const Gradients& gradients_;
  bool packs_;
  Multiplier<T> multiply_;
  Tiles<T> tiles_;
  Rows<T> k_;
  Rows<T> dk_;
  Rows<T> dv_;
  Transposed<T> k_transposed_;
  Transposed<T> v_transposed_;
  Rows<T> v_buffer_;
  Rows<T> q_;
  Rows<T> dq_;
  Rows<T> g_;
  Rows<T> out_buffer_;
  Rows<T> ds_;
  // For the products that sum over the queries. Only pairs need a second form of q and g.
  Rows<T> q_down_;
  Rows<T> g_down_;
  Rows<T> pairs_;
  std::array<Prefetcher, 8> upcoming_;
};

void attention_grad_on_cpu(const Attention& a, In g, In out, const Statistics& statistics, const Heads& dq,
                           const Heads& dk, const Heads& dv) {
  const std::vector<Block> blocks = visible_blocks(a);
  clear_unseen_gradients(a, blocks, dq, dk, dv);
  const Schedule schedule(a, blocks, false);
  const Gradients gradients{{g}, {out}, statistics, dq, dk, dv};
  visit_wide(out.dtype(), [&]<class T>() { run_tasks<Backward<T>, T>(a, schedule, gradients); });
}

const bool kAdded = attention_grad.implement(Device::kCpu, attention_grad_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
