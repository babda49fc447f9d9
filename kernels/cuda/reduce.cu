// Reductions and running sums. A long reduction is cut into parts whose results are reduced again. The cuts depend only
// on the shape and the GPU, so results are repeatable, and no thread adds more than kLongestChain terms in a row.
#include <limits>

#include "meshgrad/kernels/cuda/team.cuh"
#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/elementwise_math.h"
#include "meshgrad/kernels/internal/reduce.h"

namespace meshgrad::cuda {
namespace {

using kernels::Binary;
using kernels::In;
using kernels::Out;

constexpr int64_t kLongestChain = 128;
constexpr int64_t kShortestChain = 16;
constexpr int kInFlight = 2;

// The op, and where its results go.
template <class W>
struct Reducer {
  ReduceOp op;
  W identity;
  DType dtype;
  void* out;

  __device__ W operator()(W a, W b) const {
    if (op == ReduceOp::kSum) return kernels::evaluate<Binary::kAdd>(a, b);
    return op == ReduceOp::kMax ? kernels::evaluate<Binary::kMax>(a, b) : kernels::evaluate<Binary::kMin>(a, b);
  }

  // Combines each value that the piece has into its own total.
  template <int N>
  __device__ __forceinline__ void take(Pack<W, N>& totals, Pack<W, N> values, Piece<N> piece) const {
    if (!piece.whole()) unrolled<N>([&](int j) { values[j] = piece.has(j) ? values[j] : identity; });
    if (op == ReduceOp::kSum) {
      unrolled<N>([&](int j) { totals[j] = kernels::evaluate<Binary::kAdd>(totals[j], values[j]); });
    } else if (op == ReduceOp::kMax) {
      unrolled<N>([&](int j) { totals[j] = kernels::evaluate<Binary::kMax>(totals[j], values[j]); });
    } else {
      unrolled<N>([&](int j) { totals[j] = kernels::evaluate<Binary::kMin>(totals[j], values[j]); });
    }
  }

  __device__ void write(int64_t i, W value) const {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype == DType::kFloat16) return void(static_cast<Float16*>(out)[i] = narrow<Float16>(value));
      if (dtype == DType::kBFloat16) return void(static_cast<BFloat16*>(out)[i] = narrow<BFloat16>(value));
    }
    static_cast<W*>(out)[i] = value;
  }
};

// The `steps` of each reduction, cut into parts.
struct Parts {
  int64_t steps;
  int64_t size;
  Divisor count;
};

// `threads` share each part, and there are `reductions` such groups. Parts get shorter until they fill the GPU.
Parts cut(int64_t steps, int64_t threads, int64_t reductions) {
  const int64_t to_fill = reductions * steps / (int64_t{2048} * multiprocessor_count());
  const int64_t size = std::clamp(to_fill, kShortestChain, kLongestChain) * threads;
  return {steps, size, Divisor(ceil_div(steps, size))};
}

// The innermost dim is reduced. A step is one piece of one of the runs that make up an output.
struct RowPlan {
  Walk<1> kept;
  Walk<1> runs;
  int64_t length;
  Divisor pieces;
  Parts parts;
};

// A team reduces one part of one output, and writes out[output, part].
template <class T>
__global__ void __launch_bounds__(kBlock)
    reduce_rows_kernel(const __grid_constant__ RowPlan plan, const T* x, Reducer<Wide<T>> reducer) {
  constexpr int N = kPack<T>;
  for (int64_t row = first_row(); row < plan.kept.count * plan.parts.count.value(); row += row_step()) {
    const Divisor::Result part = plan.parts.count.divide(row);
    const int64_t base = plan.kept.offsets(part.quotient)[0];
    const int64_t begin = part.remainder * plan.parts.size;
    const int64_t end = lesser(begin + plan.parts.size, plan.parts.steps);
    Pack<Wide<T>, N> totals;
    unrolled<N>([&](int j) { totals[j] = reducer.identity; });
    for (int64_t first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
      Piece<N> pieces[kInFlight];
      Packed<T, N> packed[kInFlight];
      unrolled<kInFlight>([&](int k) {
        const int64_t step = first + k * blockDim.x;
        const Divisor::Result at = plan.runs.ndim == 0 ? Divisor::Result{0, step} : plan.pieces.divide(step);
        const int64_t offset = plan.runs.ndim == 0 || step >= end ? base : base + plan.runs.offsets(at.quotient)[0];
        pieces[k] = piece_at<N>(at.remainder * N - skew_at<N>(offset), step < end ? plan.length : -N);
        packed[k] = load(x + offset, pieces[k]);
      });
      unrolled<kInFlight>([&](int k) { reducer.take(totals, unpack(packed[k]), pieces[k]); });
    }
    unrolled<N - 1>([&](int j) { totals[0] = reducer(totals[0], totals[j + 1]); });
    const Wide<T> total = team_reduce(totals[0], reducer);
    if (threadIdx.x == 0) reducer.write(row, total);
  }
}

// The innermost dim is kept, or the reduction is short. A step is one index of the reduced dims.
template <int N>
struct ColumnPlan {
  Runs<1, N> kept;
  Walk<1> reduced;
  Divisor groups;  // of blockDim.x pieces
  Parts parts;
};

// A block reduces one part of blockDim.x pieces of the output, with its rows of threads taking turns at the steps. It
// writes out[part, output].
template <class T, int N = kPack<T>>
__global__ void __launch_bounds__(kBlock)
    reduce_columns_kernel(const __grid_constant__ ColumnPlan<N> plan, const T* x, Reducer<Wide<T>> reducer) {
  __shared__ Wide<T> shared[N][kBlock];
  const int64_t outputs = plan.kept.outer.count * plan.kept.run.size;
  for (int64_t block = blockIdx.x; block < plan.groups.value() * plan.parts.count.value(); block += gridDim.x) {
    const Divisor::Result part = plan.groups.divide(block);
    const int64_t item = part.remainder * blockDim.x + threadIdx.x;
    const bool active = item < plan.kept.items;
    const auto at = plan.kept.place(active ? item : 0);
    const int64_t begin = part.quotient * plan.parts.size;
    const int64_t end = active ? lesser(begin + plan.parts.size, plan.parts.steps) : 0;
    Pack<Wide<T>, N> totals;
    unrolled<N>([&](int j) { totals[j] = reducer.identity; });
    for (int64_t first = begin + threadIdx.y; first < end; first += kInFlight * blockDim.y) {
      Piece<N> pieces[kInFlight];
      Packed<T, N> packed[kInFlight];
      unrolled<kInFlight>([&](int k) {
        const int64_t step = first + k * blockDim.y;
        pieces[k] = {at.piece.first, step < end ? at.piece.present : 0};
        packed[k] = load(x + at.offsets[0] + plan.reduced.offsets(step < end ? step : 0)[0], pieces[k]);
      });
      unrolled<kInFlight>([&](int k) { reducer.take(totals, unpack(packed[k]), pieces[k]); });
    }
    unrolled<N>([&](int j) { shared[j][threadIdx.y * blockDim.x + threadIdx.x] = totals[j]; });
    __syncthreads();
    for (unsigned j = threadIdx.y; active && j < N; j += blockDim.y) {
      Wide<T> total = reducer.identity;
      MESHGRAD_NO_UNROLL
      for (unsigned y = 0; y < blockDim.y; ++y) total = reducer(total, shared[j][y * blockDim.x + threadIdx.x]);
      if (at.piece.has(j)) reducer.write(part.quotient * outputs + at.dense + at.piece.first + j, total);
    }
    __syncthreads();
  }
}

Scalar identity_of(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kSum) return 0;
  return internal::visit_dtype(dtype, [&]<class T>() -> Scalar {
    using Limits = std::numeric_limits<Wide<T>>;
    if constexpr (Limits::has_infinity) return op == ReduceOp::kMax ? -Limits::infinity() : Limits::infinity();
    return op == ReduceOp::kMax ? Limits::lowest() : Limits::max();
  });
}

// Calls run(reducer), aimed at `out` if there is one part. Otherwise it aims at partial results of `shape`, whose dim
// `parts_dim` is then reduced.
template <class T, class Run>
void reduce_parts(ReduceOp op, const Shape& shape, int parts_dim, Out out, const Run& run) {
  const bool last = shape[parts_dim] == 1;
  const DenseTensor target =
      last ? out : DenseTensor::empty(shape, internal::accumulation_dtype(out.dtype()), Device::kCuda);
  run(Reducer<Wide<T>>{op, identity_of(op, out.dtype()).to<Wide<T>>(), target.dtype(), elements(target)});
  if (!last) kernels::reduce(op, target, 1U << parts_dim, out);
}

template <class T>
void reduce_rows(ReduceOp op, In x, const Dims<1>& kept, Dims<1> reduced, Out out) {
  const int64_t length = reduced.pop_run().size;
  RowPlan plan{Walk<1>(kept), Walk<1>(reduced), length, Divisor(skewed_pieces<kPack<T>>(length)), {}};
  const int64_t steps = plan.runs.count * plan.pieces.value();
  const int64_t threads = steps > kShortestChain * kWarp ? kBlock : kWarp;
  plan.parts = cut(steps, threads, out.numel());
  const int64_t parts = plan.parts.count.value();
  reduce_parts<T>(op, {out.numel(), parts}, 1, out, [&](const Reducer<Wide<T>>& reducer) {
    launch("reduce", reduce_rows_kernel<T>, team_grid(out.numel() * parts, threads), plan, elements<T>(x), reducer);
  });
}

template <class T>
void reduce_columns(ReduceOp op, In x, const Dims<1>& kept, const Dims<1>& reduced, Out out) {
  ColumnPlan<kPack<T>> plan{Runs<1, kPack<T>>(kept), Walk<1>(reduced), {}, {}};
  const auto power_of_two = [](int64_t n) {
    return std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(n, kBlock)));
  };
  const unsigned width = std::min<unsigned>(power_of_two(plan.kept.items), kWarp);
  const unsigned height = std::min(kBlock / width, power_of_two(ceil_div(plan.reduced.count, kShortestChain)));
  const dim3 threads(kBlock / height, height);
  plan.groups = Divisor(ceil_div(plan.kept.items, threads.x));
  plan.parts = cut(plan.reduced.count, height, plan.kept.items);
  const int64_t parts = plan.parts.count.value();
  reduce_parts<T>(op, {parts, out.numel()}, 0, out, [&](const Reducer<Wide<T>>& reducer) {
    launch("reduce", reduce_columns_kernel<T>, {plan.groups.value() * parts, threads}, plan, elements<T>(x), reducer);
  });
}

void reduce_on_cuda(ReduceOp op, In x, std::uint32_t dims, Out out) {
  if (x.numel() == 0) return kernels::fill(identity_of(op, out.dtype()), out);
  if (x.dtype() == DType::kBool && op == ReduceOp::kSum) op = ReduceOp::kMax;
  Dims<1> kept;
  Dims<1> reduced;
  for (int d = 0; d < x.ndim(); ++d) {
    (((dims >> d) & 1U) != 0 ? reduced : kept).push({x.shape()[d], {x.shape().numel(d + 1, x.ndim())}});
  }
  const bool innermost = reduced.count > 0 && reduced.items[reduced.count - 1].strides[0] == 1;
  internal::visit_dtype(x.dtype(), [&]<class Element>() {
    using T = std::conditional_t<std::is_same_v<Element, bool>, std::uint8_t, Element>;
    if (innermost && x.numel() / out.numel() > kShortestChain) return reduce_rows<T>(op, x, kept, reduced, out);
    reduce_columns<T>(op, x, kept, reduced, out);
  });
}

// Running sums are carried in 64 bits, so that their error does not grow along a line.
template <class T>
using Running = std::conditional_t<std::is_integral_v<T>, unsigned long long, double>;

// The sum of `value` over the threads before this one, and over all of the block.
template <class V>
__device__ __forceinline__ Pack<V, 2> block_scan(V value) {
  __shared__ V of_warp[kBlock / kWarp];
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const V lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += lower;
  }
  const V before = __shfl_up_sync(kAllLanes, value, 1);
  __syncthreads();  // the last scan may still be reading
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  Pack<V, 2> sums{{lane > 0 ? before : 0, 0}};
  for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) {
    if (warp < threadIdx.x / kWarp) sums[0] += of_warp[warp];
    sums[1] += of_warp[warp];
  }
  return sums;
}

constexpr int kScanned = 8;

// For few, long lines: a block moves along a line with a carry, each thread taking kScanned neighbours.
template <class T>
__global__ void cumsum_blocks_kernel(Lines lines, bool reverse, const T* x, T* out) {
  const int64_t step = reverse ? -lines.inner : lines.inner;
  for (int64_t line = blockIdx.x; line < lines.count(); line += gridDim.x) {
    const int64_t start = lines.start(line, lines.length) + (reverse ? (lines.length - 1) * lines.inner : 0);
    Running<T> carry = 0;
    for (int64_t begin = 0; begin < lines.length; begin += blockDim.x * kScanned) {
      const Piece<kScanned> piece = piece_at<kScanned>(begin + threadIdx.x * kScanned, lines.length);
      const auto values = unpack(load(x + start, piece, step));
      Running<T> sum = 0;
      unrolled<kScanned>([&](int j) { sum += values[j]; });
      const auto sums = block_scan(sum);
      sum = carry + sums[0];
      carry += sums[1];
      unrolled<kScanned>([&](int j) {
        sum += values[j];
        if (piece.has(j)) out[start + (piece.first + j) * step] = narrow<T>(static_cast<Wide<T>>(sum));
      });
    }
  }
}

// For the rest: a thread to a line.
template <class T>
__global__ void cumsum_threads_kernel(Lines lines, bool reverse, const T* x, T* out) {
  const int64_t step = reverse ? -lines.inner : lines.inner;
  for (int64_t line = first_item(); line < lines.count(); line += item_step()) {
    int64_t at = lines.start(line, lines.length) + (reverse ? (lines.length - 1) * lines.inner : 0);
    Running<T> sum = 0;
    for (int64_t i = 0; i < lines.length; ++i, at += step) {
      sum += widen(x[at]);
      out[at] = narrow<T>(static_cast<Wide<T>>(sum));
    }
  }
}

void cumsum_on_cuda(In x, int dim, bool reverse, Out out) {
  if (x.numel() == 0) return;
  const Lines lines(x.shape(), dim);
  const auto run = [&]<class T>() {
    const bool blocks = lines.length > kWarp && lines.inner < kWarp;
    const auto threads = static_cast<unsigned>(lesser(ceil_div(lines.length, kScanned * kWarp) * kWarp, kBlock));
    launch("cumsum", blocks ? cumsum_blocks_kernel<T> : cumsum_threads_kernel<T>,
           blocks ? Grid{lines.count(), threads} : grid_for(lines.count()), lines, reverse, elements<T>(x),
           elements<T>(out));
  };
  if (x.dtype() == DType::kInt64) return run.operator()<int64_t>();
  internal::visit_float(x.dtype(), run);
}

[[maybe_unused]] const bool kAdded = kernels::reduce.implement(Device::kCuda, reduce_on_cuda) &&
                                     kernels::cumsum.implement(Device::kCuda, cumsum_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
