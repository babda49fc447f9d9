// From a flat index to offsets in strided tensors, in 64 bits and without a division instruction.
#pragma once

#include <bit>

#include "meshgrad/kernels/cuda/pack.cuh"

namespace meshgrad::cuda {

// Divides numbers in [0, 2^63) with a multiplication and a shift, as in Granlund and Montgomery's method.
class Divisor {
 public:
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  Divisor() = default;
  // An empty dim is never divided by, and counts as 1.
  explicit Divisor(int64_t value) : value_(std::max<int64_t>(value, 1)) {
    shift_ = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value_ - 1)));
    const __uint128_t excess = (__uint128_t{1} << shift_) - value_;
    magic_ = static_cast<std::uint64_t>((excess << 64) / value_) + 1;
  }

  __host__ __device__ int64_t value() const { return value_; }
  __device__ Result divide(int64_t n) const {
    const auto bits = static_cast<std::uint64_t>(n);
    const auto quotient = static_cast<int64_t>((__umul64hi(bits, magic_) + bits) >> shift_);
    return {quotient, n - quotient * value_};
  }

 private:
  int64_t value_ = 1;
  std::uint64_t magic_ = 1;
  int shift_ = 0;
};

// One dim of K tensors that are walked together.
template <int K>
struct Dim {
  int64_t size = 1;
  int64_t strides[K] = {};
};

// Dims from the outermost in, without those of size 1, and with neighbours merged where every tensor allows.
template <int K>
struct Dims {
  Dim<K> items[Shape::kMaxDims];
  int count = 0;

  void push(Dim<K> dim) {
    if (dim.size == 1) return;
    bool merges = count > 0;
    for (int k = 0; merges && k < K; ++k) merges = items[count - 1].strides[k] == dim.size * dim.strides[k];
    if (merges) dim.size *= items[--count].size;
    items[count++] = dim;
  }

  // Removes the innermost dim if its elements are adjacent or repeated in every tensor, and otherwise gives a dim of 1.
  Dim<K> pop_run() {
    if (count == 0 || std::ranges::max(items[count - 1].strides) > 1) return {};
    return items[--count];
  }
};

// Every index of some dims in row-major order.
template <int K>
struct Walk {
  int64_t count = 1;
  int ndim = 0;
  Divisor sizes[Shape::kMaxDims];
  int64_t strides[Shape::kMaxDims][K] = {};

  Walk() = default;
  explicit Walk(const Dims<K>& dims) : ndim(dims.count) {
    for (int d = 0; d < ndim; ++d) {
      count *= dims.items[d].size;
      sizes[d] = Divisor(dims.items[d].size);
      std::ranges::copy(dims.items[d].strides, strides[d]);
    }
  }

  __device__ __forceinline__ Pack<int64_t, K> offsets(int64_t index) const {
    Pack<int64_t, K> result{};
    MESHGRAD_NO_UNROLL
    for (int d = ndim - 1; d > 0; --d) {
      const Divisor::Result split = sizes[d].divide(index);
      unrolled<K>([&](int k) { result[k] += split.remainder * strides[d][k]; });
      index = split.quotient;
    }
    unrolled<K>([&](int k) { result[k] += index * strides[0][k]; });
    return result;
  }
};

// The same indices as runs along the innermost dim, each cut into pieces of N: one item of work for each piece.
template <int K, int N>
struct Runs {
  struct Place {
    Piece<N> piece;
    Pack<int64_t, K> offsets;  // of the run in each tensor
    int64_t dense;             // of the run in a contiguous tensor with these dims
  };

  Dim<K> run;
  Walk<K> outer;
  Divisor pieces;
  int64_t items;

  explicit Runs(Dims<K> dims)
      : run(dims.pop_run()), outer(dims), pieces(ceil_div(run.size, N)), items(outer.count * ceil_div(run.size, N)) {}

  __device__ __forceinline__ Place place(int64_t item) const {
    if (outer.ndim == 0) return {piece_at<N>(item * N, run.size), {}, 0};
    const Divisor::Result split = pieces.divide(item);
    return {piece_at<N>(split.remainder * N, run.size), outer.offsets(split.quotient), split.quotient * run.size};
  }
};

// A tensor seen as [outer, length, inner] around one dim. A line is the `length` elements of one (outer, inner).
struct Lines {
  int64_t outer;
  int64_t length;
  int64_t inner;

  Lines(const Shape& shape, int dim)
      : outer(shape.numel(0, dim)),
        length(dim < shape.ndim() ? shape[dim] : 1),
        inner(shape.numel(dim + 1, shape.ndim())) {}

  __host__ __device__ int64_t count() const { return outer * inner; }
  // Where a line starts if lines have `size` elements.
  __device__ int64_t start(int64_t line, int64_t size) const { return line / inner * size * inner + line % inner; }
};

}  // namespace meshgrad::cuda
