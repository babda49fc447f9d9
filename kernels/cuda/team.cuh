// A team is the blockDim.x threads that share a row: one warp, in which case a block has several teams, or else the
// whole block. Its reductions combine in an order that depends only on its size, so they are deterministic.
#pragma once

#include "meshgrad/kernels/cuda/pack.cuh"

namespace meshgrad::cuda {

inline constexpr int kMaxTeam = 512;

// Teams for `rows` rows, with about `threads` in each, to be walked with `for (r = first_row(); ...; r += row_step())`.
inline Grid team_grid(int64_t rows, int64_t threads) {
  const auto size = static_cast<unsigned>(std::clamp<int64_t>(ceil_div(threads, kWarp) * kWarp, kWarp, kMaxTeam));
  const unsigned teams = size == kWarp ? 4 : 1;
  return {ceil_div(rows, teams), dim3(size, teams)};
}
__device__ inline int64_t first_row() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
__device__ inline int64_t row_step() { return int64_t{gridDim.x} * blockDim.y; }

// The value of the lane whose number differs from this one's in `bits`.
template <class V>
__device__ __forceinline__ V exchange_lanes(V value, int bits) {
  using Word = std::conditional_t<sizeof(V) % 8 == 0, unsigned long long, unsigned>;
  constexpr int kWords = static_cast<int>(ceil_div(sizeof(V), sizeof(Word)));
  Pack<Word, kWords> words{};
  memcpy(&words, &value, sizeof(V));
  unrolled<kWords>([&](int j) { words[j] = __shfl_xor_sync(kAllLanes, words[j], bits); });
  memcpy(&value, &words, sizeof(V));
  return value;
}

// Every thread of the team calls it, and gets the result. `combine` is commutative.
template <class V, class Combine>
static __device__ __forceinline__ V team_reduce(V value, const Combine& combine) {
  MESHGRAD_UNROLL
  for (int bits = kWarp / 2; bits > 0; bits /= 2) value = combine(value, exchange_lanes(value, bits));
  if (blockDim.x == kWarp) return value;
  __shared__ V of_warp[kMaxTeam / kWarp];
  __syncthreads();  // the last reduction may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  MESHGRAD_NO_UNROLL
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

struct Plus {
  template <class W>
  __device__ W operator()(W a, W b) const {
    return a + b;
  }
  template <class W, int N>
  __device__ Pack<W, N> operator()(Pack<W, N> a, const Pack<W, N>& b) const {
    unrolled<N>([&](int j) { a[j] += b[j]; });
    return a;
  }
};

// Ignores a NaN.
struct Larger {
  template <class W>
  __device__ W operator()(W a, W b) const {
    return std::fmax(a, b);
  }
};

// This thread's k-th piece of its team's row.
template <int N>
__device__ __forceinline__ Piece<N> team_piece(int64_t k, int64_t length, int skew = 0) {
  return piece_at<N>((k * blockDim.x + threadIdx.x) * N - skew, length);
}

// Pieces of a row that each thread keeps in registers.
inline constexpr int kHeld = 4;

// A thread's share of a row that is passed over several times. `fetch(piece)` starts a piece's loads, and
// `prepare(fetched, piece)` turns them into values. The first kHeld pieces are read once, with their loads in flight
// together. Any others, in rows too long for the registers of the largest team, are read again in each pass.
template <int N, class Fetch, class Prepare, class Values>
struct HeldRow {
  int64_t length;
  int skew;
  Fetch fetch;
  Prepare prepare;
  Values held[kHeld];

  // Calls body(values, piece) for each of this thread's pieces.
  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    unrolled<kHeld>([&](int k) {
      const Piece<N> piece = team_piece<N>(k, length, skew);
      if (!piece.empty()) body(held[k], piece);
    });
    MESHGRAD_NO_UNROLL
    for (int64_t k = kHeld;; ++k) {
      const Piece<N> piece = team_piece<N>(k, length, skew);
      if (piece.empty()) return;
      body(prepare(fetch(piece), piece), piece);
    }
  }

  // Combines term(value) over the whole row.
  template <class W, class Combine, class Term>
  __device__ __forceinline__ W reduce(W result, const Combine& combine, const Term& term) const {
    each([&](const Values& values, Piece<N> piece) {
      unrolled<N>([&](int j) { result = piece.has(j) ? combine(result, term(values[j])) : result; });
    });
    return team_reduce(result, combine);
  }
};

template <int N, class Fetch, class Prepare>
__device__ __forceinline__ auto hold_row(int64_t length, int skew, const Fetch& fetch, const Prepare& prepare) {
  using Fetched = decltype(fetch(Piece<N>{}));
  HeldRow<N, Fetch, Prepare, decltype(prepare(Fetched{}, Piece<N>{}))> row{length, skew, fetch, prepare, {}};
  Fetched fetched[kHeld];
  unrolled<kHeld>([&](int k) { fetched[k] = fetch(team_piece<N>(k, length, skew)); });
  unrolled<kHeld>([&](int k) { row.held[k] = prepare(fetched[k], team_piece<N>(k, length, skew)); });
  return row;
}

}  // namespace meshgrad::cuda
