// Attention where cuDNN's does not apply: batched products around one kernel that masks, normalises and drops out.
//
// Operands are first packed as [batch, key heads, positions, group, size], where a group is the query heads that share
// a key head. Each (batch, key head) is then one product, and a tile of queries is a run of its rows. Only one tile's
// scores exist at a time, only for the keys that the tile can see, and the backward pass computes them again.
#include <array>

#include "meshgrad/kernels/cuda/attention_cudnn.h"
#include "meshgrad/kernels/cuda/draw.cuh"
#include "meshgrad/kernels/cuda/gemm.h"
#include "meshgrad/kernels/cuda/team.cuh"
#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/attention.h"
#include "meshgrad/kernels/internal/copy.h"

namespace meshgrad::cuda {
namespace {

using kernels::Attention;
using kernels::Heads;
using kernels::In;
using kernels::Out;

// Scores in a piece: one Philox block.
constexpr int N = 4;

// The scores of some queries: [batch, key heads, queries, group, keys], in rows that are `pitch` apart.
struct Tile {
  int64_t first_query;
  int64_t queries;
  int64_t keys;
  int64_t pitch;
};

// What the kernels need to know about the rows of a tile.
struct ScoreRows {
  struct Row {
    int64_t visible;  // keys
    Pack<int64_t, 4> offsets;
  };
  enum Offset : std::uint8_t { kLse, kOut, kMask, kDraw };

  Tile tile;
  int64_t count;
  Divisor group;
  Divisor queries;
  Divisor key_heads;
  int64_t strides[3][4];  // of batch, head and query, for each Offset
  int64_t diagonal;       // query i sees keys below i + diagonal
  const void* mask;
  int64_t mask_step;
  kernels::RandomKey key;
  int64_t draw_corner;
  std::uint32_t threshold;
  double kept_scale;  // 0 without dropout

  __device__ __forceinline__ Row locate(int64_t row) const {
    const Divisor::Result member = group.divide(row);
    const Divisor::Result position = queries.divide(member.quotient);
    const Divisor::Result key_head = key_heads.divide(position.quotient);
    const int64_t head = key_head.remainder * group.value() + member.remainder;
    const int64_t query = tile.first_query + position.remainder;
    Row result{query + diagonal > 0 ? lesser(query + diagonal, tile.keys) : 0, {}};
    unrolled<4>([&](int k) {
      result.offsets[k] = key_head.quotient * strides[0][k] + head * strides[1][k] + query * strides[2][k];
    });
    return result;
  }

  // Adds the mask to a piece of scores. Keys that the row cannot see get -infinity.
  template <class T>
  __device__ __forceinline__ Pack<Wide<T>, N> masked(const Row& row, Pack<Wide<T>, N> scores, int64_t first) const {
    const Piece<N> piece = piece_at<N>(first, row.visible);
    if (mask != nullptr)
      scores = Plus{}(scores, unpack(load(static_cast<const T*>(mask) + row.offsets[kMask], piece, mask_step)));
    unrolled<N>([&](int j) { scores[j] = piece.has(j) ? scores[j] : -INFINITY; });
    return scores;
  }

  // What dropout multiplies a piece of probabilities by.
  template <class W>
  __device__ __forceinline__ Pack<W, N> kept(const Row& row, int64_t first) const {
    Pack<W, N> factors{{1, 1, 1, 1}};
    if (kept_scale == 0 || first >= row.visible) return factors;
    const auto words = draw_words<N>(key, static_cast<std::uint64_t>(draw_corner + row.offsets[kDraw] + first));
    unrolled<N>([&](int j) { factors[j] = words[j] >= threshold ? static_cast<W>(kept_scale) : 0; });
    return factors;
  }
};

// A team turns a row of scores into probabilities, which may take their place.
template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1)
    probabilities_kernel(const __grid_constant__ ScoreRows rows, const Wide<T>* scores, T* probabilities,
                         Wide<T>* lse) {
  using W = Wide<T>;
  for (int64_t r = first_row(); r < rows.count; r += row_step()) {
    const ScoreRows::Row at = rows.locate(r);
    const int64_t start = r * rows.tile.pitch;
    const auto row = hold_row<N>(
        rows.tile.keys, 0, [&](Piece<N> piece) { return load(scores + start, piece_at<N>(piece.first, at.visible)); },
        [&](const Packed<W, N>& fetched, Piece<N> piece) { return rows.masked<T>(at, unpack(fetched), piece.first); });
    W top = row.reduce(W{-INFINITY}, Larger{}, [](W score) { return score; });
    if (top == -INFINITY) top = 0;
    const W sum = row.reduce(W{0}, Plus{}, [&](W score) { return quick_exp(score - top); });
    if (threadIdx.x == 0) lse[at.offsets[ScoreRows::kLse]] = top + std::log(sum);
    const W inverse = sum == 0 ? 0 : 1 / sum;
    row.each([&](Pack<W, N> values, Piece<N> piece) {
      const auto kept = rows.kept<W>(at, piece.first);
      unrolled<N>([&](int j) { values[j] = quick_exp(values[j] - top) * inverse * kept[j]; });
      store(probabilities + start, piece, values);
    });
  }
}

template <class T>
struct ForwardResults {
  const T* g;
  const T* out;
  int64_t size;
  const Wide<T>* lse;
};

// A team turns a row of scores and of the probabilities' gradients into probabilities and the scores' gradients, which
// may take their places. The row's sum of probability times gradient equals g . out, which spares a pass.
template <class T>
__global__ void __launch_bounds__(kMaxTeam, 1)
    score_grads_kernel(const __grid_constant__ ScoreRows rows, ForwardResults<T> forward, const Wide<T>* scores,
                       const Wide<T>* probability_grads, T* probabilities, T* score_grads) {
  using W = Wide<T>;
  for (int64_t r = first_row(); r < rows.count; r += row_step()) {
    const ScoreRows::Row at = rows.locate(r);
    const int64_t start = r * rows.tile.pitch;
    const int64_t out = at.offsets[ScoreRows::kOut];
    const W lse = forward.lse[at.offsets[ScoreRows::kLse]];
    W expected = 0;
    for (int64_t i = threadIdx.x; i < forward.size; i += blockDim.x)
      expected += widen(forward.g[out + i]) * widen(forward.out[out + i]);
    expected = team_reduce(expected, Plus{});
    for (int64_t first = int64_t{threadIdx.x} * N; first < rows.tile.keys; first += int64_t{blockDim.x} * N) {
      const Piece<N> seen = piece_at<N>(first, at.visible);
      const auto packed_scores = load(scores + start, seen);
      auto grads = unpack(load(probability_grads + start, seen));
      auto values = rows.masked<T>(at, unpack(packed_scores), first);
      const auto kept = rows.kept<W>(at, first);
      unrolled<N>([&](int j) {
        const W probability = lse == -INFINITY ? 0 : quick_exp(values[j] - lse);
        grads[j] = probability * (grads[j] * kept[j] - expected);
        values[j] = probability * kept[j];
      });
      const Piece<N> piece = piece_at<N>(first, rows.tile.keys);
      store(probabilities + start, piece, values);
      store(score_grads + start, piece, grads);
    }
  }
}

// Heads in the packed layout.
class PackedHeads {
 public:
  PackedHeads(const Heads& heads, int64_t key_heads, DType dtype)
      : heads_(heads),
        packed_(
            DenseTensor::empty({heads.batch(), key_heads, heads.positions(), heads.heads() / key_heads, heads.size()},
                               dtype, Device::kCuda)) {}

  const DenseTensor& tensor() const { return packed_; }

  kernels::StridedCopy packing() const {
    const Shape& shape = packed_.shape();
    const int64_t head = heads_.head_stride();
    return {
        shape,
        {heads_.tensor, heads_.first(), {heads_.batch_stride(), shape[3] * head, heads_.position_stride(), head, 1}},
        {packed_, 0, {shape.numel(1, 5), shape.numel(2, 5), shape.numel(3, 5), shape[4], 1}}};
  }

  // Rounds to the heads' dtype first, if that differs.
  kernels::StridedCopy unpacking() const {
    kernels::StridedCopy copy = packing();
    std::swap(copy.from, copy.to);
    if (packed_.dtype() != heads_.tensor.dtype()) {
      copy.from.tensor = DenseTensor::empty(packed_.shape(), heads_.tensor.dtype(), Device::kCuda);
      kernels::cast(packed_, copy.from.tensor);
    }
    return copy;
  }

  // The rows from a position on.
  Matrix from(int64_t position, bool transposed = false) const {
    const Shape& shape = packed_.shape();
    return {elements<std::byte>(packed_) + position * shape.numel(3, 5) * element_size(packed_.dtype()),
            packed_.dtype(), shape[4], shape.numel(2, 5), transposed};
  }

 private:
  Heads heads_;
  DenseTensor packed_;
};

// How one call is cut into tiles.
class Tiling {
 public:
  explicit Tiling(const Attention& attention) : attention_(attention) {
    constexpr int64_t kMostScores = int64_t{1} << 26;
    constexpr int64_t kMostQueries = 256;  // more would skip fewer of the causally masked keys
    const int64_t scores_per_query = attention.q.batch() * attention.q.heads() * pitch_of(attention.k.positions());
    queries_ = std::min(std::clamp<int64_t>(kMostScores / std::max<int64_t>(scores_per_query, 1), 1, kMostQueries),
                        attention.q.positions());
    most_scores_ = queries_ * scores_per_query;
  }

  int64_t count() const { return ceil_div(attention_.q.positions(), queries_); }
  int64_t products() const { return attention_.k.batch() * attention_.k.heads(); }
  int64_t rows(const Tile& tile) const { return tile.queries * group(); }

  Tile operator[](int64_t index) const {
    const int64_t first = index * queries_;
    const int64_t queries = std::min(queries_, attention_.q.positions() - first);
    const int64_t keys = std::clamp<int64_t>(first + queries - 1 + diagonal(), 0, attention_.k.positions());
    return {first, queries, keys, pitch_of(keys)};
  }

  // Room for any tile, which is `reused` if that has the dtype.
  DenseTensor buffer(DType dtype, const DenseTensor& reused = {}) const {
    return reused.defined() && reused.dtype() == dtype ? reused
                                                       : DenseTensor::empty({most_scores_}, dtype, Device::kCuda);
  }

  Matrix matrix(const DenseTensor& buffer, const Tile& tile, bool transposed = false) const {
    return {elements(buffer), buffer.dtype(), tile.pitch, rows(tile) * tile.pitch, transposed};
  }

  Grid grid(const Tile& tile) const { return team_grid(products() * rows(tile), ceil_div(tile.keys, N * kHeld)); }

  ScoreRows score_rows(const Tile& tile) const {
    const Attention& a = attention_;
    ScoreRows result{tile, products() * rows(tile), Divisor(group()), Divisor(tile.queries), Divisor(a.k.heads())};
    const Shape lse{a.q.batch(), a.q.heads(), a.q.positions()};
    const int64_t out[] = {lse.numel(1, 3) * a.v.size(), a.v.size(), a.q.heads() * a.v.size()};
    for (int d = 0; d < 3; ++d) {
      int64_t* strides = result.strides[d];
      strides[ScoreRows::kLse] = lse.numel(d + 1, 3);
      strides[ScoreRows::kOut] = out[d];
      strides[ScoreRows::kMask] = a.mask.defined() && a.mask.shape()[d] != 1 ? a.mask.shape().numel(d + 1, 4) : 0;
      strides[ScoreRows::kDraw] = a.dropout > 0 ? a.draw.shape.numel(d + 1, 4) : 0;
      result.draw_corner += a.draw.offset[d] * strides[ScoreRows::kDraw];
    }
    result.draw_corner += a.draw.offset[3];
    result.diagonal = diagonal();
    result.mask = elements(a.mask);
    result.mask_step = a.mask.defined() && a.mask.shape()[3] != 1 ? 1 : 0;
    result.key = a.draw.key;
    result.threshold = kernels::dropout_threshold(a.dropout);
    result.kept_scale = a.dropout > 0 ? 1 / (1 - a.dropout) : 0;
    return result;
  }

 private:
  // Tensor cores want rows that start on 16 bytes.
  static int64_t pitch_of(int64_t keys) { return ceil_div(keys, 8) * 8; }
  int64_t group() const { return attention_.q.heads() / attention_.k.heads(); }
  int64_t diagonal() const { return attention_.causal ? attention_.query_offset + 1 : attention_.k.positions(); }

  const Attention& attention_;
  int64_t queries_;
  int64_t most_scores_;
};

void attention_on_cuda(const Attention& a, Out out, Out lse) {
  if (lse.numel() == 0 || cudnn_attention(a, out, lse)) return;
  const DType dtype = out.dtype();
  const auto packed = [&](const Heads& heads) { return PackedHeads(heads, a.k.heads(), dtype); };
  const PackedHeads q = packed(a.q), k = packed(a.k), v = packed(a.v), result = packed({out});
  kernels::copy_strided(std::array{q.packing(), k.packing(), v.packing()});
  const Tiling tiles(a);
  const DenseTensor scores = tiles.buffer(lse.dtype());
  const DenseTensor probabilities = tiles.buffer(dtype, scores);
  if (tiles[0].keys == 0) kernels::fill(0, result.tensor());
  for (int64_t t = 0; t < tiles.count(); ++t) {
    const Tile tile = tiles[t];
    const int64_t rows = tiles.rows(tile);
    gemm(tiles.products(), rows, a.q.size(), tile.keys, a.scale, q.from(tile.first_query), k.from(0, true), 0,
         tiles.matrix(scores, tile));
    internal::visit_float(dtype, [&]<class T>() {
      launch("attention", probabilities_kernel<T>, tiles.grid(tile), tiles.score_rows(tile), elements<Wide<T>>(scores),
             elements<T>(probabilities), elements<Wide<T>>(lse));
    });
    if (tile.keys == 0) continue;
    gemm(tiles.products(), rows, tile.keys, a.v.size(), 1, tiles.matrix(probabilities, tile), v.from(0), 0,
         result.from(tile.first_query));
  }
  kernels::copy_strided(std::array{result.unpacking()});
}

// The gradients of k and v are summed over the tiles in order, in the wide dtype.
void attention_grad_on_cuda(const Attention& a, In g, In out, In lse, const Heads& dq, const Heads& dk,
                            const Heads& dv) {
  if (a.k.batch() == 0 || a.k.heads() == 0) return;
  if (lse.numel() > 0 && cudnn_attention_grad(a, g, out, lse, dq, dk, dv)) return;
  const DType dtype = out.dtype();
  const auto packed = [&](const Heads& heads, DType as) { return PackedHeads(heads, a.k.heads(), as); };
  const PackedHeads q = packed(a.q, dtype), k = packed(a.k, dtype), v = packed(a.v, dtype), grad = packed({g}, dtype);
  const PackedHeads q_grad = packed(dq, dtype), k_grad = packed(dk, lse.dtype()), v_grad = packed(dv, lse.dtype());
  kernels::copy_strided(std::array{q.packing(), k.packing(), v.packing(), grad.packing()});
  kernels::fill(0, k_grad.tensor());
  kernels::fill(0, v_grad.tensor());
  const Tiling tiles(a);
  const DenseTensor scores = tiles.buffer(lse.dtype());
  const DenseTensor probability_grads = tiles.buffer(lse.dtype());
  const DenseTensor probabilities = tiles.buffer(dtype, scores);
  const DenseTensor score_grads = tiles.buffer(dtype, probability_grads);
  if (tiles[0].keys == 0) kernels::fill(0, q_grad.tensor());
  for (int64_t t = 0; lse.numel() > 0 && t < tiles.count(); ++t) {
    const Tile tile = tiles[t];
    if (tile.keys == 0) continue;
    const int64_t products = tiles.products(), rows = tiles.rows(tile), first = tile.first_query;
    gemm(products, rows, a.q.size(), tile.keys, a.scale, q.from(first), k.from(0, true), 0, tiles.matrix(scores, tile));
    gemm(products, rows, a.v.size(), tile.keys, 1, grad.from(first), v.from(0, true), 0,
         tiles.matrix(probability_grads, tile));
    internal::visit_float(dtype, [&]<class T>() {
      launch("attention_grad", score_grads_kernel<T>, tiles.grid(tile), tiles.score_rows(tile),
             {elements<T>(g), elements<T>(out), a.v.size(), elements<Wide<T>>(lse)}, elements<Wide<T>>(scores),
             elements<Wide<T>>(probability_grads), elements<T>(probabilities), elements<T>(score_grads));
    });
    gemm(products, tile.keys, rows, a.v.size(), 1, tiles.matrix(probabilities, tile, true), grad.from(first), 1,
         v_grad.from(0));
    gemm(products, tile.keys, rows, a.q.size(), a.scale, tiles.matrix(score_grads, tile, true), q.from(first), 1,
         k_grad.from(0));
    gemm(products, rows, tile.keys, a.q.size(), a.scale, tiles.matrix(score_grads, tile), k.from(0), 0,
         q_grad.from(first));
  }
  kernels::copy_strided(std::array{q_grad.unpacking(), k_grad.unpacking(), v_grad.unpacking()});
}

[[maybe_unused]] const bool kAdded = kernels::attention.implement(Device::kCuda, attention_on_cuda) &&
                                     kernels::attention_grad.implement(Device::kCuda, attention_grad_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
