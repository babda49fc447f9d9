// Loops over arrays a vector at a time. A source file that defines HWY_TARGET_INCLUDE as its own name and then includes
// this header is compiled once for each target.
#include <cstddef>
#include <cstdint>

#include "meshgrad/kernels/cpu/targets.h"

// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

#if defined(MESHGRAD_KERNELS_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MESHGRAD_KERNELS_CPU_LANES_INL_H
#undef MESHGRAD_KERNELS_CPU_LANES_INL_H
#else
#define MESHGRAD_KERNELS_CPU_LANES_INL_H
#endif

// Marks the body of a vector loop.
#undef MESHGRAD_VECTOR_BODY
#define MESHGRAD_VECTOR_BODY HWY_ATTR __attribute__((always_inline))

// Without masked loads and stores, a partial one is a long run of branches that is not worth inlining.
#undef MESHGRAD_PARTIAL_ACCESS
#if HWY_MEM_OPS_MIGHT_FAULT
#define MESHGRAD_PARTIAL_ACCESS HWY_NOINLINE
#else
#define MESHGRAD_PARTIAL_ACCESS HWY_INLINE
#endif

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
using Vec = hn::Vec<Tag<T>>;
template <class T>
inline constexpr std::int64_t kLanes = hn::MaxLanes(Tag<T>());

template <class T>
HWY_INLINE Vec<T> splat(T value) {
  return hn::Set(Tag<T>(), value);
}

template <class T>
MESHGRAD_PARTIAL_ACCESS Vec<T> load_first(const T* from, std::size_t count) {
  return hn::LoadN(Tag<T>(), from, count);
}

template <class T>
MESHGRAD_PARTIAL_ACCESS void store_first(Vec<T> v, T* to, std::size_t count) {
  hn::StoreN(v, Tag<T>(), to, count);
}

// A whole vector's place in the arrays of a loop.
template <class T>
struct Whole {
  std::int64_t index;

  HWY_INLINE Vec<T> load(const T* array) const { return hn::LoadU(Tag<T>(), array + index); }
  HWY_INLINE void store(Vec<T> v, T* array) const { hn::StoreU(v, Tag<T>(), array + index); }
  HWY_INLINE Vec<T> pad(Vec<T> v, T /*padding*/) const { return v; }
};

// The place of the last `count` elements. The other lanes load as zero, and `pad` replaces them.
template <class T>
struct Tail {
  std::int64_t index;
  std::size_t count;

  HWY_INLINE Vec<T> load(const T* array) const { return load_first(array + index, count); }
  HWY_INLINE void store(Vec<T> v, T* array) const { store_first(v, array + index, count); }
  HWY_INLINE Vec<T> pad(Vec<T> v, T padding) const {
    return hn::IfThenElse(hn::FirstN(Tag<T>(), count), v, splat(padding));
  }
};

// Calls `body(at)` with each Whole of [first, last), and then with its Tail if it has one.
template <class T, class Body>
HWY_INLINE void for_each_vector(std::int64_t first, std::int64_t last, const Body& body) {
  for (; first + kLanes<T> <= last; first += kLanes<T>) body(Whole<T>{first});
  if (first < last) body(Tail<T>{first, static_cast<std::size_t>(last - first)});
}

template <class T, class Body>
HWY_INLINE void for_each_vector(std::int64_t count, const Body& body) {
  for_each_vector<T>(0, count, body);
}

// Folds `term(at)` over [0, count) into one vector, in four chains so that the latency of `combine` is hidden.
template <class T, class Combine, class Term>
HWY_INLINE Vec<T> fold_vectors(std::int64_t count, T identity, const Combine& combine, const Term& term) {
  constexpr std::int64_t kStep = kLanes<T>;
  Vec<T> a = splat(identity);
  Vec<T> b = a;
  Vec<T> c = a;
  Vec<T> d = a;
  std::int64_t i = 0;
  for (; i + 4 * kStep <= count; i += 4 * kStep) {
    a = combine(a, term(Whole<T>{i}));
    b = combine(b, term(Whole<T>{i + kStep}));
    c = combine(c, term(Whole<T>{i + 2 * kStep}));
    d = combine(d, term(Whole<T>{i + 3 * kStep}));
  }
  a = combine(combine(a, b), combine(c, d));
  for_each_vector<T>(i, count, [&](auto at) MESHGRAD_VECTOR_BODY { a = combine(a, at.pad(term(at), identity)); });
  return a;
}

template <class T, class Term>
HWY_INLINE T sum_of(std::int64_t count, const Term& term) {
  const auto add = [](Vec<T> a, Vec<T> b) MESHGRAD_VECTOR_BODY { return hn::Add(a, b); };
  return hn::ReduceSum(Tag<T>(), fold_vectors<T>(count, T(0), add, term));
}

// The result may or may not be NaN if a term is.
template <class T, class Term>
HWY_INLINE T max_of(std::int64_t count, const Term& term) {
  const auto larger = [](Vec<T> a, Vec<T> b) MESHGRAD_VECTOR_BODY { return hn::Max(a, b); };
  return hn::ReduceMax(Tag<T>(), fold_vectors<T>(count, static_cast<T>(-__builtin_inf()), larger, term));
}

}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
