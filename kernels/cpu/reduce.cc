// A reduction is a series of passes, each of which shortens the middle of an [outer, length, inner] by a fixed factor.
// The resulting tree keeps long sums accurate, gives threads work whatever the shape, and does not depend on them.
#include "meshgrad/kernels/internal/reduce.h"

#include <algorithm>
#include <limits>

#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/elementwise_math.h"
#include "meshgrad/runtime/internal/visit_dtype.h"

#ifndef MESHGRAD_KERNELS_CPU_REDUCE_CC
#define MESHGRAD_KERNELS_CPU_REDUCE_CC
namespace meshgrad::kernels::cpu {
namespace {

template <class T>
struct Folds {
  T identity;
  // Returns the fold of x[0, count).
  T (*along)(const T* x, std::int64_t count);
  // Folds each of `rows` rows into totals[0, columns).
  void (*down)(const T* x, std::int64_t stride, std::int64_t rows, std::int64_t columns, T* totals);
};

template <class T>
constexpr T identity_of(Binary op) {
  using Limits = std::numeric_limits<T>;
  if (op == Binary::kAdd) return T(0);
  if constexpr (Limits::has_infinity) {
    return op == Binary::kMax ? -Limits::infinity() : Limits::infinity();
  } else {
    return op == Binary::kMax ? Limits::lowest() : Limits::max();
  }
}

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/reduce.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;

template <Binary kOp>
HWY_INLINE Floats combine(Floats a, Floats b) {
  if constexpr (kOp == Binary::kAdd) {
    return hn::Add(a, b);
  } else {
    return hn::IfThenElse(hn::Or(kOp == Binary::kMax ? hn::Gt(a, b) : hn::Lt(a, b), hn::IsNaN(a)), a, b);
  }
}

template <Binary kOp>
float fold_along(const float* x, std::int64_t count) {
  const Tag<float> d;
  const Floats lanes = fold_vectors<float>(
      count, identity_of<float>(kOp), [](Floats a, Floats b) MESHGRAD_VECTOR_BODY { return combine<kOp>(a, b); },
      [&](auto at) MESHGRAD_VECTOR_BODY { return at.load(x); });
  if (kOp == Binary::kAdd || !hn::AllFalse(d, hn::IsNaN(lanes))) return hn::ReduceSum(d, lanes);
  return kOp == Binary::kMax ? hn::ReduceMax(d, lanes) : hn::ReduceMin(d, lanes);
}

template <Binary kOp>
void fold_down(const float* x, std::int64_t stride, std::int64_t rows, std::int64_t columns, float* totals) {
  for (; rows >= 4; rows -= 4, x += 4 * stride) {
    for_each_vector<float>(columns, [&](auto at) MESHGRAD_VECTOR_BODY {
      const Floats upper = combine<kOp>(at.load(x), at.load(x + stride));
      const Floats lower = combine<kOp>(at.load(x + 2 * stride), at.load(x + 3 * stride));
      at.store(combine<kOp>(at.load(totals), combine<kOp>(upper, lower)), totals);
    });
  }
  for (; rows > 0; --rows, x += stride) {
    for_each_vector<float>(
        columns, [&](auto at) MESHGRAD_VECTOR_BODY { at.store(combine<kOp>(at.load(totals), at.load(x)), totals); });
  }
}

template <Binary kOp>
Folds<float> vector_folds() {
  return {identity_of<float>(kOp), fold_along<kOp>, fold_down<kOp>};
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

template <Binary kOp, class T>
Folds<T> folds_of() {
  if constexpr (std::is_same_v<T, float>) {
    return MESHGRAD_BEST(vector_folds<kOp>)();
  } else {
    const auto along = [](const T* x, std::int64_t count) {
      T total = identity_of<T>(kOp);
      for (std::int64_t i = 0; i < count; ++i) total = evaluate<kOp>(total, x[i]);
      return total;
    };
    const auto down = [](const T* x, std::int64_t stride, std::int64_t rows, std::int64_t columns, T* totals) {
      for (; rows > 0; --rows, x += stride) {
        for (std::int64_t i = 0; i < columns; ++i) totals[i] = evaluate<kOp>(totals[i], x[i]);
      }
    };
    return {identity_of<T>(kOp), along, down};
  }
}

template <class T>
Folds<T> folds_of(ReduceOp op) {
  if (op == ReduceOp::kSum) return folds_of<Binary::kAdd, T>();
  return op == ReduceOp::kMax ? folds_of<Binary::kMax, T>() : folds_of<Binary::kMin, T>();
}

// From [outer, length, inner] to [outer, pieces(), inner].
struct Pass {
  std::int64_t outer;
  std::int64_t length;
  std::int64_t inner;

  std::int64_t piece() const { return inner == 1 ? 4096 : 128; }
  std::int64_t pieces() const { return ceil_div(length, piece()); }
};

template <class T>
void run_along(const Folds<T>& folds, Pass pass, In x, T* out) {
  const std::int64_t pieces = pass.pieces();
  parallel_for(pass.outer * pieces, pass.length / pieces + 16, [&](std::int64_t first, std::int64_t last) {
    Staged<T> from(x);
    std::int64_t row = first / pieces;
    std::int64_t start = first % pieces * pass.piece();
    for (std::int64_t task = first; task < last; ++task) {
      const std::int64_t count = std::min(pass.piece(), pass.length - start);
      out[task] = folds.along(from.read(row * pass.length + start, count), count);
      start += count;
      if (start == pass.length) {
        start = 0;
        ++row;
      }
    }
  });
}

template <class T>
void run_down(const Folds<T>& folds, Pass pass, In x, T* out) {
  const std::int64_t pieces = pass.pieces();
  const std::int64_t strips = ceil_div(pass.inner, kStagedRun);
  const std::int64_t cost = pass.length / pieces * (pass.inner / strips);
  parallel_for(pass.outer * pieces * strips, cost, [&](std::int64_t first, std::int64_t last) {
    Staged<T> from(x);
    for (std::int64_t task = first; task < last; ++task) {
      const std::int64_t column = task % strips * kStagedRun;
      const std::int64_t columns = std::min(kStagedRun, pass.inner - column);
      const std::int64_t row = task / strips % pieces * pass.piece();
      const std::int64_t rows = std::min(pass.piece(), pass.length - row);
      const std::int64_t start = (task / strips / pieces * pass.length + row) * pass.inner + column;
      T* totals = out + task / strips * pass.inner + column;
      std::fill_n(totals, columns, folds.identity);
      const std::int64_t rows_at_once = is_narrow(x.dtype()) ? 1 : rows;
      for (std::int64_t r = 0; r < rows; r += rows_at_once) {
        folds.down(from.read(start + r * pass.inner, columns), pass.inner, rows_at_once, columns, totals);
      }
    }
  });
}

// The passes over each group of neighbouring reduced dims, last group first.
class Passes {
 public:
  Passes(const Shape& shape, std::uint32_t dims) : shape_(shape), dims_(dims), dim_(shape.ndim()) {}

  // There must be something left to reduce.
  Pass next() {
    if (length_ == 1) {
      for (; !reduced(dim_ - 1) || shape_[dim_ - 1] == 1; --dim_) inner_ *= shape_[dim_ - 1];
      for (; dim_ > 0 && (reduced(dim_ - 1) || shape_[dim_ - 1] == 1); --dim_) length_ *= shape_[dim_ - 1];
    }
    const Pass pass{shape_.numel(0, dim_), length_, inner_};
    length_ = pass.pieces();
    return pass;
  }

 private:
  bool reduced(int dim) const { return (dims_ >> dim & 1U) != 0; }

  const Shape& shape_;
  std::uint32_t dims_;
  int dim_;
  std::int64_t length_ = 1;
  std::int64_t inner_ = 1;
};

template <class T>
void reduce_as(ReduceOp op, In x, std::uint32_t dims, Out out) {
  const Folds<T> folds = folds_of<T>(op);
  if (x.numel() == 0) return fill(folds.identity, out);
  Passes passes(x.shape(), dims);
  DenseTensor partial = x;
  while (partial.numel() > out.numel()) {
    const Pass pass = passes.next();
    const std::int64_t count = pass.outer * pass.pieces() * pass.inner;
    const bool into_out = count == out.numel() && !is_narrow(out.dtype());
    DenseTensor result = into_out ? out : DenseTensor::empty({count}, dtype_of<T>());
    (pass.inner == 1 ? run_along<T> : run_down<T>)(folds, pass, partial, result.data<T>());
    if (into_out) return;
    partial = std::move(result);
  }
  cast(partial, out);
}

void reduce_on_cpu(ReduceOp op, In x, std::uint32_t dims, Out out) {
  internal::visit_dtype(x.dtype(),
                        [&]<class T>() { reduce_as<std::conditional_t<sizeof(T) == 2, float, T>>(op, x, dims, out); });
}

const bool kAdded = reduce.implement(Device::kCpu, reduce_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif
