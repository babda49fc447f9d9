#include "meshgrad/kernels/internal/softmax.h"

#include <algorithm>
#include <cmath>

#include "meshgrad/kernels/cpu/loop_nest.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/copy.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/softmax.cc"
#include "meshgrad/kernels/cpu/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void softmax_row(const T* x, std::int64_t count, bool log, T* y) {
  const Vec<T> shift = splat(max_of<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY { return at.load(x); }));
  const T total = sum_of<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> z = hn::Sub(at.load(x), shift);
    const Vec<T> weight = exponential(z);
    at.store(log ? z : weight, y);
    return weight;
  });
  const Vec<T> factor = splat(log ? T(1) : 1 / total);
  const Vec<T> offset = splat(log ? -std::log(total) : T(0));
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY { at.store(hn::MulAdd(at.load(y), factor, offset), y); });
}

template <class T>
void softmax_grad_row(const T* g, const T* y, std::int64_t count, bool log, T* dx) {
  const Vec<T> total = splat(sum_of<T>(
      count, [&](auto at) MESHGRAD_VECTOR_BODY { return log ? at.load(g) : hn::Mul(at.load(g), at.load(y)); }));
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> upstream = at.load(g);
    const Vec<T> output = at.load(y);
    at.store(log ? hn::NegMulAdd(exponential(output), total, upstream) : hn::Mul(output, hn::Sub(upstream, total)), dx);
  });
}

// Adds the sums of exp(x - shift) and of x - shift to `sums`.
template <class T>
void add_logit_sums(const T* x, std::int64_t count, T shift, double* sums) {
  Vec<T> weights = splat(T(0));
  Vec<T> logits = weights;
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> z = hn::Sub(at.load(x), splat(shift));
    weights = hn::Add(weights, at.pad(exponential(z), 0));
    logits = hn::Add(logits, at.pad(z, 0));
  });
  sums[0] += hn::ReduceSum(Tag<T>(), weights);
  sums[1] += hn::ReduceSum(Tag<T>(), logits);
}

// dx = factor exp(x - shift) + offset
template <class T>
void scaled_exponentials(const T* x, std::int64_t count, T shift, T factor, T offset, T* dx) {
  for_each_vector<T>(count, [&](auto at) MESHGRAD_VECTOR_BODY {
    at.store(hn::MulAdd(exponential(hn::Sub(at.load(x), splat(shift))), splat(factor), splat(offset)), dx);
  });
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

// From [outer, rows, columns] to [outer, columns, rows].
void swap_last_dims(In x, std::int64_t outer, std::int64_t rows, std::int64_t columns, Out out) {
  const StridedCopy copy{
      {outer, rows, columns}, {x, 0, {rows * columns, columns, 1}}, {out, 0, {rows * columns, 1, rows}}};
  copy_strided({&copy, 1});
}

// Calls `body(first_row, last_row, out, inputs...)` on tensors in which the dim is last, transposing them if need be.
template <class Body, class... Inputs>
void along_rows(AroundDim around, Out out, const Body& body, const Inputs&... inputs) {
  if (out.numel() == 0) return;
  const auto run = [&](const auto&... tensors) {
    parallel_for(around.outer * around.inner, 8 * around.size,
                 [&](std::int64_t first, std::int64_t last) { body(first, last, tensors...); });
  };
  if (around.inner == 1) return run(out, inputs...);
  const auto as_rows = [&](In x) {
    DenseTensor rows = DenseTensor::empty(x.shape(), x.dtype());
    swap_last_dims(x, around.outer, around.size, around.inner, rows);
    return rows;
  };
  const DenseTensor result = DenseTensor::empty(out.shape(), out.dtype());
  run(result, as_rows(inputs)...);
  swap_last_dims(result, around.outer, around.inner, around.size, out);
}

template <class T>
void softmax_as(In x, int dim, bool log, Out out) {
  const std::int64_t size = x.shape()[dim];
  const auto run = MESHGRAD_BEST_FOR(T, softmax_row);
  const auto rows = [&](std::int64_t first, std::int64_t last, Out result, In input) {
    Staged<T> from(input);
    Staged<T> to(result);
    for (std::int64_t at = first * size; at < last * size; at += size) {
      run(from.read(at, size), size, log, to.write(at, size));
      to.commit();
    }
  };
  along_rows(AroundDim(x.shape(), dim), out, rows, x);
}

template <class T>
void softmax_grad_as(In g, In y, int dim, bool log, Out dx) {
  const std::int64_t size = y.shape()[dim];
  const auto run = MESHGRAD_BEST_FOR(T, softmax_grad_row);
  const auto rows = [&](std::int64_t first, std::int64_t last, Out result, In g_rows, In y_rows) {
    Staged<T> upstream(g_rows);
    Staged<T> output(y_rows);
    Staged<T> to(result);
    for (std::int64_t at = first * size; at < last * size; at += size) {
      run(upstream.read(at, size), output.read(at, size), size, log, to.write(at, size));
      to.commit();
    }
  };
  along_rows(AroundDim(y.shape(), dim), dx, rows, g, y);
}

template <class T>
void cross_entropy_stats_as(const Logits& logits, Out stats) {
  const std::int64_t classes = logits.values.shape().back();
  const auto add_sums = MESHGRAD_BEST_FOR(T, add_logit_sums);
  parallel_for(logits.targets.numel(), 4 * classes, [&](std::int64_t first, std::int64_t last) {
    Staged<T> values(logits.values);
    for (std::int64_t row = first; row < last; ++row) {
      T* out = stats.data<T>() + 3 * row;
      std::fill_n(out, 3, T(0));
      const std::int64_t target = logits.targets.data<std::int64_t>()[row];
      if (target == logits.ignore_index) continue;
      if (target < 0 || target >= logits.classes.total)
        throw_bad_id(logits.classes.label, target, logits.classes.total);
      const T shift = logits.shift.data<T>()[row];
      double sums[2] = {};
      for (std::int64_t start = 0; start < classes; start += kStagedRun) {
        const std::int64_t count = std::min(kStagedRun, classes - start);
        add_sums(values.read(row * classes + start, count), count, shift, sums);
      }
      const std::int64_t column = target - logits.classes.first;
      out[0] = static_cast<T>(sums[0]);
      if (column >= 0 && column < classes) out[1] = *values.read(row * classes + column, 1) - shift;
      out[2] = static_cast<T>(sums[1]);
    }
  });
}

template <class T>
void cross_entropy_stats_grad_as(const Logits& logits, In g, Out dx) {
  const std::int64_t classes = logits.values.shape().back();
  const auto run = MESHGRAD_BEST_FOR(T, scaled_exponentials);
  parallel_for(logits.targets.numel(), 4 * classes, [&](std::int64_t first, std::int64_t last) {
    Staged<T> values(logits.values);
    Staged<T> to(dx);
    for (std::int64_t row = first; row < last; ++row) {
      T* out = to.write(row * classes, classes);
      const std::int64_t target = logits.targets.data<std::int64_t>()[row];
      if (target == logits.ignore_index) {
        std::fill_n(out, classes, T(0));
      } else {
        const T* factors = g.data<T>() + 3 * row;
        run(values.read(row * classes, classes), classes, logits.shift.data<T>()[row], factors[0], factors[2], out);
        const std::int64_t column = target - logits.classes.first;
        if (target >= logits.classes.first && column < classes) out[column] += factors[1];
      }
      to.commit();
    }
  });
}

void softmax_on_cpu(In x, int dim, bool log, Out out) {
  visit_wide(x.dtype(), [&]<class T>() { softmax_as<T>(x, dim, log, out); });
}

void softmax_grad_on_cpu(In g, In y, int dim, bool log, Out dx) {
  visit_wide(y.dtype(), [&]<class T>() { softmax_grad_as<T>(g, y, dim, log, dx); });
}

void cross_entropy_stats_on_cpu(const Logits& logits, Out stats) {
  visit_wide(stats.dtype(), [&]<class T>() { cross_entropy_stats_as<T>(logits, stats); });
}

void cross_entropy_stats_grad_on_cpu(const Logits& logits, In g, Out dx) {
  visit_wide(dx.dtype(), [&]<class T>() { cross_entropy_stats_grad_as<T>(logits, g, dx); });
}

const bool kAdded = softmax.implement(Device::kCpu, softmax_on_cpu) &&
                    softmax_grad.implement(Device::kCpu, softmax_grad_on_cpu) &&
                    cross_entropy_stats.implement(Device::kCpu, cross_entropy_stats_on_cpu) &&
                    cross_entropy_stats_grad.implement(Device::kCpu, cross_entropy_stats_grad_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif
