// Flash attention's forward pass. A task packs its keys and values once, and then goes through tiles of scores that
// stay in cache, while the next task's rows are prefetched.
#include <array>
#include <cmath>
#include <limits>

#include "meshgrad/kernels/cpu/attention_tasks.h"

namespace meshgrad::kernels::cpu {
namespace {

template <class T>
class Forward {
 public:
  Forward(const Attention& attention, const Schedule& schedule, Arena<T>& arena, const Heads& out,
          const Statistics& statistics)
      : a_(attention),
        out_(out),
        statistics_(statistics),
        packs_(schedule.packs_keys),
        multiply_(a_.q.tensor.dtype(), packs_),
        tiles_(a_, schedule, arena),
        k_buffer_(arena.take(packs_ ? 0 : kTileKeys, a_.k.size())),
        v_buffer_(arena.take(packs_ ? multiply_.words(schedule.most_keys) : kTileKeys, a_.v.size())),
        k_transposed_(arena, packs_ ? schedule.most_keys : 0, multiply_.words(a_.k.size())),
        pairs_(arena.take(multiply_.in_pairs() ? kTileQueries : 0, kTileKeys / 2)),
        q_buffer_(arena.take(kTileQueries, a_.q.size())),
        sums_(arena.take(kTileQueries, a_.v.size())) {}

  void run(const Task& task, const Task& next) {
    if (packs_) {
      upcoming_ = {prefetcher(a_.k, next.keys()), prefetcher(a_.v, next.keys()), prefetcher(a_.q, next.first_queries()),
                   prefetcher(out_, next.first_queries())};
      k_transposed_.fill(stored(a_.k, task.keys()), multiply_.along_rows());
      pack(a_.v, task.keys(), v_buffer_, multiply_.down_columns());
    }
    tiles_.for_each_span(task, [&](const Span& queries) { attend(task, queries); });
  }

 private:
  void attend(const Task& task, const Span& queries) {
    const Rows<T> q = pack(a_.q, queries, q_buffer_, multiply_.along_rows());
    T maxima[kTileQueries];
    T totals[kTileQueries] = {};
    T factors[kTileQueries] = {};
    std::fill_n(maxima, kTileQueries, -std::numeric_limits<T>::infinity());
    Rows<T> earlier;
    tiles_.for_each_tile(task.block, queries, [&](const ScoreTile<T>& tile, std::int64_t key) {
      const Span keys{queries.batch, task.key_head, task.block.keys.first + key, tile.keys};
      if (packs_) {
        multiply_({queries.count, a_.q.size(), padded(tile.keys), q, false, k_transposed_.tile(key), tile.scores},
                  upcoming_);
      } else {
        multiply_by_dots<T>(
            {queries.count, a_.q.size(), tile.keys, q, false, readable(a_.k, keys, k_buffer_), tile.scores});
      }
      exponentiate_scores(tile, maxima, totals, factors);
      tiles_.drop(queries, keys.first, tile.keys, tile.scores);
      if (earlier.data != nullptr) scale_rows<T>(queries.count, a_.v.size(), sums_, factors, sums_);
      const Rows<T> v = packs_ ? v_buffer_.from(multiply_.words(key)) : readable(a_.v, keys, v_buffer_);
      const Rows<T> weights = multiply_.operand(tile.scores, queries.count, tile.keys, Pairing::kInRows, pairs_);
      multiply_({queries.count, tile.keys, a_.v.size(), weights, false, v, sums_, earlier}, upcoming_);
      earlier = sums_;
    });
    if (earlier.data == nullptr) std::fill_n(sums_.data, queries.count * sums_.stride, T(0));
    for (std::int64_t r = 0; r < queries.count; ++r) factors[r] = totals[r] == 0 ? 0 : 1 / totals[r];
    unpack<T>(sums_, factors, out_, queries);
    save_statistics(queries, maxima, totals);
  }

  void save_statistics(const Span& queries, const T* maxima, const T* totals) const {
    T* lse = statistics_.lse.template data<T>();
    T* remainders = static_cast<T*>(statistics_.remainder.raw_data());
    for (std::int64_t r = 0; r < queries.count; ++r) {
      const std::int64_t at = statistics_offset(a_, queries, r);
      const T log_total = std::log(totals[r]);
      lse[at] = maxima[r] + log_total;
      if (remainders != nullptr) remainders[at] = totals[r] == 0 ? 0 : maxima[r] - lse[at] + log_total;
    }
  }

  const Attention& a_;
  const Heads& out_;
  const Statistics& statistics_;
  bool packs_;
  Multiplier<T> multiply_;
  Tiles<T> tiles_;
  Rows<T> k_buffer_;
  Rows<T> v_buffer_;
  Transposed<T> k_transposed_;
  Rows<T> pairs_;
  Rows<T> q_buffer_;
  Rows<T> sums_;
  std::array<Prefetcher, 4> upcoming_;
};

void attention_on_cpu(const Attention& a, Out out, const Statistics& statistics) {
  const std::vector<Block> blocks = visible_blocks(a);
  clear_blind_queries(a, blocks, out, statistics);
  const Schedule schedule(a, blocks, true);
  visit_wide(out.dtype(), [&]<class T>() { run_tasks<Forward<T>, T>(a, schedule, Heads{out}, statistics); });
}

const bool kAdded = attention.implement(Device::kCpu, attention_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
