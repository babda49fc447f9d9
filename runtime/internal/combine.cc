#include "meshgrad/runtime/internal/combine.h"

#include <algorithm>
#include <cmath>

#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::internal {
namespace {

template <ReduceOp kOp, class T>
T combined(T a, T b) {
  if constexpr (kOp != ReduceOp::kSum) {
    return std::isnan(a) || (kOp == ReduceOp::kMax ? a > b : a < b) ? a : b;
  } else if constexpr (std::is_same_v<T, bool>) {
    return a || b;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
  } else {
    return a + b;
  }
}

template <ReduceOp kOp, class T>
void combine_as(std::span<const std::byte* const> arrays, T* out, std::int64_t count) {
  using Wide = std::conditional_t<sizeof(T) == 2, float, T>;
  const auto array = [&](std::size_t i) { return reinterpret_cast<const T*>(arrays[i]); };
  const T* const last = array(arrays.size() - 1);
  if (arrays.size() == 2) {
    const T* const first = array(0);
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) out[i] = T(combined<kOp, Wide>(first[i], last[i]));
    return;
  }
  constexpr std::int64_t kRun = 512;
  Wide partial[kRun];
  for (std::int64_t start = 0; start < count; start += kRun) {
    const std::int64_t run = std::min(kRun, count - start);
    std::copy_n(array(0) + start, run, partial);
    for (std::size_t k = 1; k + 1 < arrays.size(); ++k) {
      const T* const next = array(k) + start;
      for (std::int64_t i = 0; i < run; ++i) partial[i] = combined<kOp, Wide>(partial[i], next[i]);
    }
#pragma omp simd
    for (std::int64_t i = 0; i < run; ++i) out[start + i] = T(combined<kOp, Wide>(partial[i], last[start + i]));
  }
}

}  // namespace

void combine(std::span<const std::byte* const> arrays, std::byte* out, std::int64_t count, DType dtype, ReduceOp op) {
  visit_dtype(dtype, [&]<class T>() {
    T* const typed = reinterpret_cast<T*>(out);
    if (op == ReduceOp::kSum) return combine_as<ReduceOp::kSum>(arrays, typed, count);
    if (op == ReduceOp::kMax) return combine_as<ReduceOp::kMax>(arrays, typed, count);
    combine_as<ReduceOp::kMin>(arrays, typed, count);
  });
}

}  // namespace meshgrad::internal
