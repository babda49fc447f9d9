// Along the last dim a team takes a row, in skewed pieces so that rows of any length get aligned loads. Along another
// dim a thread takes a line, and its neighbours read the neighbouring lines.
#include "meshgrad/kernels/cuda/ids.cuh"
#include "meshgrad/kernels/cuda/team.cuh"
#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/softmax.h"

namespace meshgrad::cuda {
namespace {

using kernels::In;
using kernels::Out;

// Turns a line's elements into results, given its maximum and its sum of exponentials.
template <class W>
struct Normalizer {
  bool log;
  W top;
  W factor;

  __device__ Normalizer(bool logarithm, W maximum, W sum)
      : log(logarithm), top(maximum), factor(log ? std::log(sum) : 1 / sum) {}
  __device__ W operator()(W x) const { return log ? x - top - factor : quick_exp(x - top) * factor; }
};

template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1) softmax_rows_kernel(Lines lines, bool log, const T* x, T* out) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  for (int64_t r = first_row(); r < lines.outer; r += row_step()) {
    const int64_t start = r * lines.length;
    const auto row = hold_row<N>(
        lines.length, skew_at<N>(start), [&](Piece<N> piece) { return load(x + start, piece); },
        [](const Packed<T, N>& fetched, Piece<N> /*piece*/) { return unpack(fetched); });
    const W top = row.reduce(W{-INFINITY}, Larger{}, [](W value) { return value; });
    const Normalizer<W> normalize(log, top, row.reduce(W{0}, Plus{}, [&](W value) { return quick_exp(value - top); }));
    row.each([&](Pack<W, N> values, Piece<N> piece) {
      unrolled<N>([&](int j) { values[j] = normalize(values[j]); });
      store(out + start, piece, values);
    });
  }
}

template <class T>
__global__ void softmax_lines_kernel(Lines lines, bool log, const T* x, T* out) {
  using W = Wide<T>;
  for (int64_t line = first_item(); line < lines.count(); line += item_step()) {
    const int64_t start = lines.start(line, lines.length);
    const int64_t end = start + lines.length * lines.inner;
    W top = -INFINITY;
    for (int64_t i = start; i < end; i += lines.inner) top = Larger{}(top, widen(x[i]));
    double sum = 0;
    for (int64_t i = start; i < end; i += lines.inner) sum += quick_exp(widen(x[i]) - top);
    const Normalizer<W> normalize(log, top, static_cast<W>(sum));
    for (int64_t i = start; i < end; i += lines.inner) out[i] = narrow<T>(normalize(widen(x[i])));
  }
}

// `sum` is that of g for the logarithm, and otherwise that of g y.
template <class W>
__device__ W softmax_slope(bool log, W g, W y, W sum) {
  return log ? g - quick_exp(y) * sum : y * (g - sum);
}

template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1)
    softmax_grad_rows_kernel(Lines lines, bool log, const T* g, const T* y, T* dx) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  using Pair = Pack<Packed<T, N>, 2>;
  for (int64_t r = first_row(); r < lines.outer; r += row_step()) {
    const int64_t start = r * lines.length;
    const auto row = hold_row<N>(
        lines.length, skew_at<N>(start),
        [&](Piece<N> piece) { return Pair{{load(g + start, piece), load(y + start, piece)}}; },
        [](const Pair& fetched, Piece<N> /*piece*/) { return fetched; });
    W sum = 0;
    row.each([&](const Pair& pair, Piece<N> /*piece*/) {
      const auto grads = unpack(pair[0]);
      const auto values = unpack(pair[1]);
      unrolled<N>([&](int j) { sum += log ? grads[j] : grads[j] * values[j]; });
    });
    sum = team_reduce(sum, Plus{});
    row.each([&](const Pair& pair, Piece<N> piece) {
      auto grads = unpack(pair[0]);
      const auto values = unpack(pair[1]);
      unrolled<N>([&](int j) { grads[j] = softmax_slope(log, grads[j], values[j], sum); });
      store(dx + start, piece, grads);
    });
  }
}

template <class T>
__global__ void softmax_grad_lines_kernel(Lines lines, bool log, const T* g, const T* y, T* dx) {
  for (int64_t line = first_item(); line < lines.count(); line += item_step()) {
    const int64_t start = lines.start(line, lines.length);
    const int64_t end = start + lines.length * lines.inner;
    double sum = 0;
    for (int64_t i = start; i < end; i += lines.inner) sum += log ? widen(g[i]) : widen(g[i]) * widen(y[i]);
    for (int64_t i = start; i < end; i += lines.inner) {
      dx[i] = narrow<T>(softmax_slope(log, widen(g[i]), widen(y[i]), static_cast<Wide<T>>(sum)));
    }
  }
}

template <class T>
Grid row_grid(int64_t rows, int64_t length) {
  return team_grid(rows, ceil_div(skewed_pieces<kPack<T>>(length), kHeld));
}

bool suits_teams(const Lines& lines) { return lines.inner == 1 && lines.length > 8; }

void softmax_on_cuda(In x, int dim, bool log, Out out) {
  if (x.numel() == 0) return;
  const Lines lines(x.shape(), dim);
  const bool teams = suits_teams(lines);
  internal::visit_float(x.dtype(), [&]<class T>() {
    launch("softmax", teams ? softmax_rows_kernel<T> : softmax_lines_kernel<T>,
           teams ? row_grid<T>(lines.outer, lines.length) : grid_for(lines.count()), lines, log, elements<T>(x),
           elements<T>(out));
  });
}

void softmax_grad_on_cuda(In g, In y, int dim, bool log, Out dx) {
  if (y.numel() == 0) return;
  const Lines lines(y.shape(), dim);
  const bool teams = suits_teams(lines);
  internal::visit_float(y.dtype(), [&]<class T>() {
    launch("softmax_grad", teams ? softmax_grad_rows_kernel<T> : softmax_grad_lines_kernel<T>,
           teams ? row_grid<T>(lines.outer, lines.length) : grid_for(lines.count()), lines, log, elements<T>(g),
           elements<T>(y), elements<T>(dx));
  });
}

template <class T>
struct LogitRows {
  int64_t rows;
  const T* values;
  const int64_t* targets;
  const Wide<T>* shift;
  HeldIds classes;
  int64_t ignore_index;

  explicit LogitRows(const kernels::Logits& logits)
      : rows(logits.targets.numel()),
        values(elements<T>(logits.values)),
        targets(elements<int64_t>(logits.targets)),
        shift(elements<Wide<T>>(logits.shift)),
        classes{logits.classes, logits.values.shape().back()},
        ignore_index(logits.ignore_index) {}

  Grid grid() const { return row_grid<T>(rows, lesser(classes.count, kBlock * kHeld * kPack<T>)); }

  // Calls body(z, piece) for this thread's pieces of a row, with kHeld loads in flight.
  template <class Body>
  __device__ __forceinline__ void stream(int64_t row, const Body& body) const {
    constexpr int N = kPack<T>;
    const int64_t start = row * classes.count;
    const auto piece = [&](int64_t k) { return team_piece<N>(k, classes.count, skew_at<N>(start)); };
    const Wide<T> top = shift[row];
    for (int64_t first = 0; !piece(first).empty(); first += kHeld) {
      Packed<T, N> packed[kHeld];
      unrolled<kHeld>([&](int k) { packed[k] = load(values + start, piece(first + k)); });
      unrolled<kHeld>([&](int k) {
        if (piece(first + k).empty()) return;
        auto z = unpack(packed[k]);
        unrolled<N>([&](int j) { z[j] -= top; });
        body(z, piece(first + k));
      });
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1) stats_kernel(LogitRows<T> logits, Wide<T>* stats) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  for (int64_t r = first_row(); r < logits.rows; r += row_step()) {
    const bool counts = logits.targets[r] != logits.ignore_index;
    Pack<W, 2> sums{};
    if (counts) {
      logits.stream(r, [&](const Pack<W, N>& z, Piece<N> piece) {
        Pack<W, 2> terms{};
        unrolled<N>([&](int j) {
          if (piece.has(j)) terms = Plus{}(terms, {{quick_exp(z[j]), z[j]}});
        });
        sums = Plus{}(sums, terms);
      });
    }
    sums = team_reduce(sums, Plus{});
    if (threadIdx.x != 0) continue;
    const int64_t target = counts ? logits.classes.locate(logits.targets[r]) : -1;
    stats[3 * r] = sums[0];
    stats[3 * r + 1] = target >= 0 ? widen(logits.values[r * logits.classes.count + target]) - logits.shift[r] : 0;
    stats[3 * r + 2] = sums[1];
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1) stats_grad_kernel(LogitRows<T> logits, const Wide<T>* g, T* dx) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  for (int64_t r = first_row(); r < logits.rows; r += row_step()) {
    const bool counts = logits.targets[r] != logits.ignore_index;
    const int64_t target = counts ? logits.classes.locate(logits.targets[r]) : -1;
    const Pack<W, 3> weights{{g[3 * r], g[3 * r + 1], g[3 * r + 2]}};
    logits.stream(r, [&](Pack<W, N> z, Piece<N> piece) {
      const int64_t distance = target - piece.first;
      const int hit = distance >= 0 && distance < N ? static_cast<int>(distance) : -1;
      unrolled<N>(
          [&](int j) { z[j] = counts ? weights[0] * quick_exp(z[j]) + (j == hit ? weights[1] : 0) + weights[2] : 0; });
      store(dx + r * logits.classes.count, piece, z);
    });
  }
}

void cross_entropy_stats_on_cuda(const kernels::Logits& logits, Out stats) {
  internal::visit_float(logits.values.dtype(), [&]<class T>() {
    const LogitRows<T> rows(logits);
    launch("cross_entropy_stats", stats_kernel<T>, rows.grid(), rows, elements<Wide<T>>(stats));
  });
}

void cross_entropy_stats_grad_on_cuda(const kernels::Logits& logits, In g, Out dx) {
  internal::visit_float(logits.values.dtype(), [&]<class T>() {
    const LogitRows<T> rows(logits);
    launch("cross_entropy_stats_grad", stats_grad_kernel<T>, rows.grid(), rows, elements<Wide<T>>(g), elements<T>(dx));
  });
}

[[maybe_unused]] const bool kAdded =
    kernels::softmax.implement(Device::kCuda, softmax_on_cuda) &&
    kernels::softmax_grad.implement(Device::kCuda, softmax_grad_on_cuda) &&
    kernels::cross_entropy_stats.implement(Device::kCuda, cross_entropy_stats_on_cuda) &&
    kernels::cross_entropy_stats_grad.implement(Device::kCuda, cross_entropy_stats_grad_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
