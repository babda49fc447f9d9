// Each row is read from memory once, and the passes after the first find it in cache.
#include "meshgrad/kernels/internal/norm.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/reduce.h"

#ifndef MESHGRAD_KERNELS_CPU_NORM_CC
#define MESHGRAD_KERNELS_CPU_NORM_CC
namespace meshgrad::kernels::cpu {
namespace {

// A Norm in the type that it is computed in.
template <class T>
struct WideNorm {
  explicit WideNorm(const Norm& norm)
      : columns(norm.columns),
        eps(static_cast<T>(norm.eps)),
        centered(norm.centered),
        owners{widened(norm.scale), widened(norm.bias)},
        scale(static_cast<const T*>(owners[0].raw_data())),
        bias(static_cast<const T*>(owners[1].raw_data())) {}

  std::int64_t columns;
  T eps;
  bool centered;
  DenseTensor owners[2];
  const T* scale;
  const T* bias;
};

template <class T>
struct Moments {
  T mean;
  T variance;
  T inverse_deviation;
  T rest_of_mean;

  void record(T* stats) const {
    stats[0] = mean;
    stats[1] = inverse_deviation;
    stats[2] = rest_of_mean;
  }
};

// The CPU cannot guess which entries of an embedding come next. So each of the four passes over a row prefetches one of
// these, which keeps memory busy all the time: all at once would stall the arithmetic.
struct NextRow {
  const std::byte* for_pass[4];
  std::int64_t element_bytes;
};

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/norm.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

// y may be x. It calls `meanwhile(pass, index)` for each vector of passes 1 to 3.
template <class T, class Meanwhile>
HWY_INLINE Moments<T> normalize_in_passes(const WideNorm<T>& norm, const T* x, T* y, const Meanwhile& meanwhile) {
  const std::int64_t count = norm.columns;
  const auto element = [&](auto at) MESHGRAD_VECTOR_BODY {
    meanwhile(1, at.index);
    return at.load(x);
  };
  const T rough = norm.centered ? sum_of<T>(count, element) / count : 0;
  Vec<T> deviations = splat(T(0));
  const T squares = sum_of<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    meanwhile(2, at.index);
    const Vec<T> deviation = hn::Sub(at.load(x), splat(rough));
    deviations = hn::Add(deviations, at.pad(deviation, 0));
    return hn::Mul(deviation, deviation);
  });
  const T correction = norm.centered ? hn::ReduceSum(Tag<T>(), deviations) / count : 0;
  const T variance = std::max(squares / count - correction * correction, T(0));
  const T inverse_deviation = 1 / std::sqrt(variance + norm.eps);
  const T* scale = norm.scale;
  const T* bias = norm.bias;
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    meanwhile(3, at.index);
    Vec<T> result = hn::Mul(hn::Sub(hn::Sub(at.load(x), splat(rough)), splat(correction)), splat(inverse_deviation));
    if (scale != nullptr) result = hn::Mul(result, at.load(scale));
    if (bias != nullptr) result = hn::Add(result, at.load(bias));
    at.store(result, y);
  });
  const T mean = rough + correction;
  return {mean, variance, inverse_deviation, correction - (mean - rough)};
}

template <class T>
Moments<T> normalize_row(const WideNorm<T>& norm, const T* x, T* y) {
  return normalize_in_passes(norm, x, y, [](int /*pass*/, std::int64_t /*index*/) {});
}

// `sum` is scratch memory for one row.
template <class T>
void normalize_sum(const WideNorm<T>& norm, std::span<const T* const> terms, const NextRow next, T* sum, T* y) {
  const auto prefetch = [next](int pass, std::int64_t index) MESHGRAD_VECTOR_BODY {
    __builtin_prefetch(next.for_pass[pass] + index * next.element_bytes);
  };
  for_each_vector<T>(norm.columns, [&](auto at) MESHGRAD_VECTOR_BODY {
    prefetch(0, at.index);
    Vec<T> total = at.load(terms[0]);
    for (const T* term : terms.subspan(1)) total = hn::Add(total, at.load(term));
    at.store(total, sum);
  });
  normalize_in_passes(norm, sum, y, prefetch);
}

// Writes dx, and adds the row's share to `sums`: that of the scale's gradient, then that of the bias's.
template <class T>
void normalize_row_grad(const WideNorm<T>& norm, const T* g, const T* x, const T* stats, const T* addend, T* dx,
                        T* sums) {
  const std::int64_t count = norm.columns;
  const T* scale = norm.scale;
  const Vec<T> mean = splat(stats[0]);
  const Vec<T> inverse_deviation = splat(stats[1]);
  const Vec<T> rest = splat(stats[2] * stats[1]);
  const auto normalized = [&](auto at) MESHGRAD_VECTOR_BODY {
    return at.pad(hn::MulSub(hn::Sub(at.load(x), mean), inverse_deviation, rest), 0);
  };
  Vec<T> total = splat(T(0));
  Vec<T> projection = total;
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> unit = normalized(at);
    const Vec<T> upstream = at.load(g);
    const Vec<T> scaled = scale != nullptr ? hn::Mul(upstream, at.load(scale)) : upstream;
    total = hn::Add(total, scaled);
    projection = hn::MulAdd(scaled, unit, projection);
    at.store(hn::MulAdd(upstream, unit, at.load(sums)), sums);
    at.store(hn::Add(upstream, at.load(sums + count)), sums + count);
  });
  total = splat(norm.centered ? hn::ReduceSum(Tag<T>(), total) / count : 0);
  projection = splat(hn::ReduceSum(Tag<T>(), projection) / count);
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> scaled = scale != nullptr ? hn::Mul(at.load(g), at.load(scale)) : at.load(g);
    const Vec<T> term = hn::Mul(hn::NegMulAdd(normalized(at), projection, hn::Sub(scaled, total)), inverse_deviation);
    at.store(addend != nullptr ? hn::Add(term, at.load(addend)) : term, dx);
  });
}

// out = (relu ? max(a, 0) : a) + b
template <class T>
void add_rows(const T* a, bool relu, const T* b, std::int64_t count, T* out) {
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> first = at.load(a);
    at.store(hn::Add(relu ? hn::IfThenZeroElse(hn::Le(first, splat(T(0))), first) : first, at.load(b)), out);
  });
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

// The residual and the sum are optional.
template <class T>
void layer_norm_as(const WideNorm<T>& norm, In x, In residual, Out sum, Out y, Out stats) {
  const std::int64_t columns = norm.columns;
  const auto add = MESHGRAD_BEST_FOR(T, add_rows);
  const auto normalize = MESHGRAD_BEST_FOR(T, normalize_row);
  parallel_for(x.numel() / columns, 3 * columns, [&](std::int64_t first, std::int64_t last) {
    Staged<T> terms(x);
    Staged<T> residuals(residual);
    Staged<T> sums(sum);
    Staged<T> from(sum.defined() ? sum : x);
    Staged<T> to(y);
    for (std::int64_t row = first; row < last; ++row) {
      const std::int64_t at = row * columns;
      if (sum.defined()) {
        add(terms.read(at, columns), false, residuals.read(at, columns), columns, sums.write(at, columns));
        sums.commit();
      }
      normalize(norm, from.read(at, columns), to.write(at, columns)).record(stats.data<T>() + kNormStats * row);
      to.commit();
    }
  });
}

template <class T>
void layer_norm_grad_as(const WideNorm<T>& norm, In g, In x, In stats, const NormGrads& grads) {
  // Each group of rows has its own sums, so that their order does not depend on the threads.
  constexpr std::int64_t kGroup = 64;
  const std::int64_t columns = norm.columns;
  const std::int64_t rows = x.numel() / columns;
  const std::int64_t groups = ceil_div(rows, kGroup);
  const DenseTensor partial = DenseTensor::empty({groups, 2 * columns}, dtype_of<T>());
  const auto row_grad = MESHGRAD_BEST_FOR(T, normalize_row_grad);
  parallel_for(groups, 4 * kGroup * columns, [&](std::int64_t first, std::int64_t last) {
    Staged<T> upstream(g);
    Staged<T> input(x);
    Staged<T> addend(grads.addend);
    Staged<T> to(grads.dx);
    std::fill_n(partial.data<T>() + first * 2 * columns, (last - first) * 2 * columns, T(0));
    for (std::int64_t row = first * kGroup; row < std::min(rows, last * kGroup); ++row) {
      const std::int64_t at = row * columns;
      row_grad(norm, upstream.read(at, columns), input.read(at, columns), stats.data<T>() + kNormStats * row,
               addend.read(at, columns), to.write(at, columns), partial.data<T>() + row / kGroup * 2 * columns);
      to.commit();
    }
  });
  const DenseTensor sums = DenseTensor::empty({2 * columns}, dtype_of<T>());
  reduce(ReduceOp::kSum, partial, 1U, sums);
  if (grads.dscale.tensor.defined()) scale_into(sums.view({columns}), {}, 1, grads.dscale);
  if (grads.dbias.tensor.defined()) scale_into(sums.view({columns}, columns), {}, 1, grads.dbias);
}

void check_ids(const Lookup& lookup) {
  const std::int64_t entries = lookup.table.shape()[0];
  for (const std::int64_t id : std::span(lookup.ids.data<std::int64_t>(), lookup.ids.numel())) {
    if (id < 0 || id >= entries) throw_bad_id(lookup.label, id, entries);
  }
}

NextRow row_after(std::int64_t row, std::int64_t columns, std::span<const Lookup> lookups, Out y) {
  const std::int64_t next = std::min(row + 1, lookups[0].ids.numel() - 1);
  const auto entry = [&](std::size_t i) {
    const Lookup& lookup = lookups[std::min(i, lookups.size() - 1)];
    return address_of(lookup.table, lookup.ids.data<std::int64_t>()[next] * columns);
  };
  return {{entry(0), entry(2), address_of(y, next * columns), entry(1)}, element_size(y.dtype())};
}

template <class T>
void embedding_layer_norm_as(const WideNorm<T>& norm, std::span<const Lookup> lookups, Out y) {
  const std::int64_t columns = norm.columns;
  const auto normalize = MESHGRAD_BEST_FOR(T, normalize_sum);
  for (const Lookup& lookup : lookups) check_ids(lookup);
  parallel_for(y.numel() / columns, 4 * columns, [&](std::int64_t first, std::int64_t last) {
    std::vector<Staged<T>> tables;
    for (const Lookup& lookup : lookups) tables.emplace_back(lookup.table);
    Staged<T> to(y);
    std::vector<const T*> entries(lookups.size());
    std::vector<T> sum(columns);
    for (std::int64_t row = first; row < last; ++row) {
      for (std::size_t i = 0; i < lookups.size(); ++i)
        entries[i] = tables[i].read(lookups[i].ids.data<std::int64_t>()[row] * columns, columns);
      normalize(norm, entries, row_after(row, columns, lookups, y), sum.data(), to.write(row * columns, columns));
      to.commit();
    }
  });
}

template <class T>
void residual_layer_norm_as(const WideNorm<T>& norm, In product, bool relu, In residual, Out y, Out mean,
                            Out variance) {
  const std::int64_t columns = norm.columns;
  const auto normalize = MESHGRAD_BEST_FOR(T, normalize_row);
  const auto add = MESHGRAD_BEST_FOR(T, add_rows);
  parallel_for(y.numel() / columns, 4 * columns, [&](std::int64_t first, std::int64_t last) {
    Staged<T> products(product);
    Staged<T> residuals(residual);
    Staged<T> to(y);
    Staged<T> means(mean);
    Staged<T> variances(variance);
    for (std::int64_t row = first; row < last; ++row) {
      const std::int64_t at = row * columns;
      T* out = to.write(at, columns);
      add(products.read(at, columns), relu, residuals.read(at, columns), columns, out);
      const Moments<T> moments = normalize(norm, out, out);
      to.commit();
      means.set(row, moments.mean);
      variances.set(row, moments.variance);
    }
  });
}

void add_layer_norm_on_cpu(const Norm& norm, In x, In residual, Out sum, Out y, Out stats) {
  visit_wide(x.dtype(), [&]<class T>() { layer_norm_as(WideNorm<T>(norm), x, residual, sum, y, stats); });
}

void layer_norm_on_cpu(const Norm& norm, In x, Out y, Out stats) { add_layer_norm_on_cpu(norm, x, {}, {}, y, stats); }

void layer_norm_grad_on_cpu(const Norm& norm, In g, In x, In stats, const NormGrads& grads) {
  visit_wide(x.dtype(), [&]<class T>() { layer_norm_grad_as(WideNorm<T>(norm), g, x, stats, grads); });
}

void embedding_layer_norm_on_cpu(const Norm& norm, std::span<const Lookup> lookups, Out y) {
  visit_wide(y.dtype(), [&]<class T>() { embedding_layer_norm_as(WideNorm<T>(norm), lookups, y); });
}

void residual_layer_norm_on_cpu(const Norm& norm, In product, bool relu, In residual, Out y, Out mean, Out variance) {
  visit_wide(y.dtype(),
             [&]<class T>() { residual_layer_norm_as(WideNorm<T>(norm), product, relu, residual, y, mean, variance); });
}

const bool kAdded = layer_norm.implement(Device::kCpu, layer_norm_on_cpu) &&
                    add_layer_norm.implement(Device::kCpu, add_layer_norm_on_cpu) &&
                    layer_norm_grad.implement(Device::kCpu, layer_norm_grad_on_cpu) &&
                    embedding_layer_norm.implement(Device::kCpu, embedding_layer_norm_on_cpu) &&
                    residual_layer_norm.implement(Device::kCpu, residual_layer_norm_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif
