// A team normalises a row that it holds in registers, so memory is read once although the variance is taken about the
// mean in a second pass.
#include <vector>

#include "meshgrad/kernels/cuda/ids.cuh"
#include "meshgrad/kernels/cuda/team.cuh"
#include "meshgrad/kernels/internal/norm.h"

namespace meshgrad::cuda {
namespace {

using kernels::In;
using kernels::Norm;
using kernels::Out;

template <class T>
struct NormRows {
  int64_t rows;
  int64_t columns;
  Wide<T> eps;
  bool centered;
  const T* scale;
  const T* bias;

  NormRows(const Norm& norm, In x)
      : rows(x.numel() / norm.columns),
        columns(norm.columns),
        eps(static_cast<Wide<T>>(norm.eps)),
        centered(norm.centered),
        scale(elements<T>(norm.scale)),
        bias(elements<T>(norm.bias)) {}
};

// The three sources of rows. Each fetches and prepares pieces as HeldRow asks, and records a row's statistics.
template <class T, int N = kPack<T>>
struct PlainRows {
  const T* x;
  Wide<T>* stats;

  __device__ Packed<T, N> fetch(int64_t row, int64_t columns, Piece<N> piece) const {
    return load(x + row * columns, piece);
  }
  __device__ Pack<Wide<T>, N> prepare(const Packed<T, N>& fetched) const { return unpack(fetched); }
  __device__ void record(int64_t row, Wide<T> mean, Wide<T> /*variance*/, Wide<T> inverse_deviation) const {
    stats[2 * row] = mean;
    stats[2 * row + 1] = inverse_deviation;
  }
};

template <class T, int N = kPack<T>>
struct ResidualRows {
  const T* product;
  bool relu;
  const T* residual;
  T* means;
  T* variances;

  __device__ Pack<Packed<T, N>, 2> fetch(int64_t row, int64_t columns, Piece<N> piece) const {
    return {{load(product + row * columns, piece), load(residual + row * columns, piece)}};
  }
  __device__ Pack<Wide<T>, N> prepare(const Pack<Packed<T, N>, 2>& fetched) const {
    auto values = unpack(fetched[0]);
    unrolled<N>([&](int j) { values[j] = relu && values[j] <= 0 ? 0 : values[j]; });
    return Plus{}(values, unpack(fetched[1]));
  }
  __device__ void record(int64_t row, Wide<T> mean, Wide<T> variance, Wide<T> /*inverse_deviation*/) const {
    means[row] = narrow<T>(mean);
    variances[row] = narrow<T>(variance);
  }
};

struct Table {
  const int64_t* ids;
  const void* entries;
  HeldIds held;
};

template <class T, int N = kPack<T>>
struct LookedUpRows {
  const Table* tables;
  int count;

  __device__ Pack<Wide<T>, N> fetch(int64_t row, int64_t columns, Piece<N> piece) const {
    Pack<Wide<T>, N> sum{};
    MESHGRAD_NO_UNROLL
    for (int t = 0; t < count && !piece.empty(); ++t) {
      const int64_t entry = tables[t].held.locate(tables[t].ids[row]);
      if (entry >= 0)
        sum = Plus{}(sum, unpack(load(static_cast<const T*>(tables[t].entries) + entry * columns, piece)));
    }
    return sum;
  }
  __device__ Pack<Wide<T>, N> prepare(const Pack<Wide<T>, N>& fetched) const { return fetched; }
  __device__ void record(int64_t /*row*/, Wide<T> /*mean*/, Wide<T> /*variance*/, Wide<T> /*inverse_deviation*/) const {
  }
};

template <class T, class Source>
__global__ void __launch_bounds__(kMaxTeam, 1) norm_kernel(NormRows<T> norm, Source source, T* y) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  const auto columns = static_cast<W>(norm.columns);
  for (int64_t r = first_row(); r < norm.rows; r += row_step()) {
    const auto row = hold_row<N>(
        norm.columns, 0, [&](Piece<N> piece) { return source.fetch(r, norm.columns, piece); },
        [&](const auto& fetched, Piece<N> /*piece*/) { return source.prepare(fetched); });
    const W mean = norm.centered ? row.reduce(W{0}, Plus{}, [](W x) { return x; }) / columns : 0;
    const W variance = row.reduce(W{0}, Plus{}, [&](W x) { return (x - mean) * (x - mean); }) / columns;
    const W inverse_deviation = 1 / std::sqrt(variance + norm.eps);
    if (threadIdx.x == 0) source.record(r, mean, variance, inverse_deviation);
    row.each([&](Pack<W, N> values, Piece<N> piece) {
      const auto packed_scale = norm.scale != nullptr ? load(norm.scale, piece) : Packed<T, N>{};
      const auto bias = unpack(norm.bias != nullptr ? load(norm.bias, piece) : Packed<T, N>{});
      const auto scale = unpack(packed_scale);
      unrolled<N>([&](int j) {
        values[j] = (values[j] - mean) * inverse_deviation * (norm.scale != nullptr ? scale[j] : 1) + bias[j];
      });
      store(y + r * norm.columns, piece, values);
    });
  }
}

template <class T, class Source>
void launch_norm(const char* name, const Norm& norm, const Source& source, Out y) {
  const NormRows<T> rows(norm, y);
  launch(name, norm_kernel<T, Source>, team_grid(rows.rows, ceil_div(rows.columns, kPack<T> * kHeld)), rows, source,
         elements<T>(y));
}

void layer_norm_on_cuda(const Norm& norm, In x, Out y, Out stats) {
  internal::visit_float(y.dtype(), [&]<class T>() {
    launch_norm<T>("layer_norm", norm, PlainRows<T>{elements<T>(x), elements<Wide<T>>(stats)}, y);
  });
}

void residual_layer_norm_on_cuda(const Norm& norm, In product, bool relu, In residual, Out y, Out mean, Out variance) {
  internal::visit_float(y.dtype(), [&]<class T>() {
    const ResidualRows<T> source{elements<T>(product), relu, elements<T>(residual), elements<T>(mean),
                                 elements<T>(variance)};
    launch_norm<T>("residual_layer_norm", norm, source, y);
  });
}

void embedding_layer_norm_on_cuda(const Norm& norm, std::span<const kernels::Lookup> lookups, Out y) {
  if (y.numel() == 0) return;
  std::vector<Table> tables;
  for (const kernels::Lookup& lookup : lookups) {
    const int64_t entries = lookup.table.numel() / norm.columns;
    tables.push_back({elements<int64_t>(lookup.ids), elements(lookup.table), {{0, entries, lookup.label}, entries}});
  }
  const DenseTensor uploaded = upload(tables.data(), static_cast<int64_t>(tables.size() * sizeof(Table)));
  internal::visit_float(y.dtype(), [&]<class T>() {
    const LookedUpRows<T> source{elements<Table>(uploaded), static_cast<int>(tables.size())};
    launch_norm<T>("embedding_layer_norm", norm, source, y);
  });
}

// The backward pass holds two tensors and two sums for each column, and so fewer pieces.
constexpr int kHeldInGrad = 2;

// One row in the backward pass. Pieces are numbered as by team_piece.
template <class T, int N = kPack<T>>
struct RowGrad {
  using W = Wide<T>;
  using Values = Pack<W, N>;
  using Fetched = Pack<Packed<T, N>, 2>;

  const NormRows<T>& norm;
  const T* g;
  const T* x;
  W mean;
  W inverse_deviation;
  Pack<W, 2> moments{};  // the sums of g * scale, and of that times the normalised x

  __device__ Piece<N> piece(int64_t k) const { return team_piece<N>(k, norm.columns); }
  __device__ __forceinline__ Fetched fetch(int64_t k) const { return {{load(g, piece(k)), load(x, piece(k))}}; }

  // Calls body(j, g, g * scale, normalised x). Absent elements have a g of 0.
  template <class Body>
  __device__ __forceinline__ void each(const Fetched& fetched, int64_t k, const Body& body) const {
    const Values scales = unpack(norm.scale != nullptr ? load(norm.scale, piece(k)) : Packed<T, N>{});
    const Values gs = unpack(fetched[0]);
    const Values xs = unpack(fetched[1]);
    unrolled<N>([&](int j) {
      body(j, gs[j], norm.scale != nullptr ? gs[j] * scales[j] : gs[j], (xs[j] - mean) * inverse_deviation);
    });
  }

  // Adds a piece's terms to the moments, and to its sums for dscale and dbias.
  __device__ __forceinline__ void add(const Fetched& fetched, int64_t k, Pack<Values, 2>& sums) {
    each(fetched, k, [&](int j, W grad, W scaled_grad, W normal) {
      moments = Plus{}(moments, {{scaled_grad, scaled_grad * normal}});
      sums[0][j] += grad * normal;
      sums[1][j] += grad;
    });
  }

  __device__ __forceinline__ void write(const Fetched& fetched, int64_t k, W shift, W slope, T* dx) const {
    Values values;
    each(fetched, k, [&](int j, W /*grad*/, W scaled_grad, W normal) {
      values[j] = (scaled_grad - shift - normal * slope) * inverse_deviation;
    });
    store(dx, piece(k), values);
  }
};

// A team takes every row_step()-th row. Beside dx it sums those rows' terms of dscale and dbias into its own
// partial[team, 2, columns], if there is one: in registers for the pieces that it holds, and in place for any others.
template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1)
    norm_grad_kernel(NormRows<T> norm, const T* g, const T* x, const Wide<T>* stats, T* dx, Wide<T>* partial) {
  using W = Wide<T>;
  constexpr int N = kPack<T>;
  if (first_row() >= norm.rows) return;
  const auto own = [&](int t) { return partial + (first_row() * 2 + t) * norm.columns; };
  Pack<Pack<W, N>, 2> sums[kHeldInGrad] = {};
  for (int64_t r = first_row(); r < norm.rows; r += row_step()) {
    const int64_t start = r * norm.columns;
    RowGrad<T> row{norm, g + start, x + start, norm.centered ? stats[2 * r] : 0, stats[2 * r + 1]};
    MESHGRAD_NO_UNROLL
    for (int64_t k = kHeldInGrad; !row.piece(k).empty(); ++k) {
      Pack<Pack<W, N>, 2> terms{};
      row.add(row.fetch(k), k, terms);
      if (partial == nullptr) continue;
      unrolled<2>([&](int t) {
        if (r != first_row()) terms[t] = Plus{}(terms[t], unpack(load(own(t), row.piece(k))));
        store(own(t), row.piece(k), terms[t]);
      });
    }
    typename RowGrad<T>::Fetched held[kHeldInGrad];
    unrolled<kHeldInGrad>([&](int k) { held[k] = row.fetch(k); });
    unrolled<kHeldInGrad>([&](int k) { row.add(held[k], k, sums[k]); });
    const Pack<W, 2> moments = team_reduce(row.moments, Plus{});
    const W shift = norm.centered ? moments[0] / static_cast<W>(norm.columns) : 0;
    const W slope = moments[1] / static_cast<W>(norm.columns);
    unrolled<kHeldInGrad>([&](int k) { row.write(held[k], k, shift, slope, dx + start); });
    MESHGRAD_NO_UNROLL
    for (int64_t k = kHeldInGrad; !row.piece(k).empty(); ++k) row.write(row.fetch(k), k, shift, slope, dx + start);
  }
  if (partial == nullptr) return;
  unrolled<kHeldInGrad>(
      [&](int k) { unrolled<2>([&](int t) { store(own(t), team_piece<N>(k, norm.columns), sums[k][t]); }); });
}

constexpr int kSummedColumns = 8;
constexpr int kSummedTeams = kBlock / kSummedColumns;

// A block adds up the teams' sums for a few columns of [dscale, dbias], in a fixed order.
template <class T>
__global__ void sum_teams_kernel(const Wide<T>* partial, int64_t teams, int64_t columns, T* dscale, T* dbias) {
  __shared__ Wide<T> shared[kSummedTeams][kSummedColumns];
  for (int64_t first = int64_t{blockIdx.x} * kSummedColumns; first < 2 * columns;
       first += int64_t{gridDim.x} * kSummedColumns) {
    const int64_t column = first + threadIdx.x;
    Wide<T> sum = 0;
    for (int64_t team = threadIdx.y; team < teams && column < 2 * columns; team += kSummedTeams) {
      sum += partial[team * 2 * columns + column];
    }
    shared[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    T* out = column < columns ? dscale : dbias;
    if (threadIdx.y == 0 && column < 2 * columns && out != nullptr) {
      for (int y = 1; y < kSummedTeams; ++y) sum += shared[y][threadIdx.x];
      out[column < columns ? column : column - columns] = narrow<T>(sum);
    }
    __syncthreads();
  }
}

void layer_norm_grad_on_cuda(const Norm& norm, In g, In x, In stats, Out dx, Out dscale, Out dbias) {
  // As many as a multiprocessor surely has registers for. More teams would only make more partial sums.
  constexpr int64_t kResidentThreads = 512;
  internal::visit_float(x.dtype(), [&]<class T>() {
    const NormRows<T> rows(norm, x);
    Grid grid = team_grid(rows.rows, ceil_div(rows.columns, kPack<T> * kHeldInGrad));
    const bool sums = dscale.defined() || dbias.defined();
    const int64_t resident = kResidentThreads / (grid.threads.x * grid.threads.y) * multiprocessor_count();
    if (sums) grid.blocks = std::min({grid.blocks, resident, max_blocks()});
    const int64_t teams = std::min(grid.blocks * grid.threads.y, rows.rows);
    const DenseTensor partial = sums ? scratch<Wide<T>>(teams * 2 * rows.columns) : DenseTensor();
    launch("layer_norm_grad", norm_grad_kernel<T>, grid, rows, elements<T>(g), elements<T>(x), elements<Wide<T>>(stats),
           elements<T>(dx), elements<Wide<T>>(partial));
    if (!sums) return;
    launch("layer_norm_grad", sum_teams_kernel<T>,
           {ceil_div(2 * rows.columns, kSummedColumns), dim3(kSummedColumns, kSummedTeams)}, elements<Wide<T>>(partial),
           teams, rows.columns, elements<T>(dscale), elements<T>(dbias));
  });
}

[[maybe_unused]] const bool kAdded =
    kernels::layer_norm.implement(Device::kCuda, layer_norm_on_cuda) &&
    kernels::layer_norm_grad.implement(Device::kCuda, layer_norm_grad_on_cuda) &&
    kernels::embedding_layer_norm.implement(Device::kCuda, embedding_layer_norm_on_cuda) &&
    kernels::residual_layer_norm.implement(Device::kCuda, residual_layer_norm_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
