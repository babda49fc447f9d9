#include "meshgrad/kernels/internal/optimizer.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "meshgrad/kernels/cpu/elementwise_runs.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/elementwise.h"

#ifndef MESHGRAD_KERNELS_CPU_OPTIMIZER_CC
#define MESHGRAD_KERNELS_CPU_OPTIMIZER_CC
namespace meshgrad::kernels::cpu {
namespace {

enum class Rule : std::uint8_t { kSgd, kAdamW, kLambMoments, kLambApply };

// The update of a run of one slot's elements.
template <class T>
struct UpdateRun {
  std::int64_t count;
  T* parameter;
  const T* grad;
  T* first;
  T* second;
  T* direction;  // where LAMB's first half leaves u
  double grad_scale;
  double beta1;
  double beta2;
  double eps;
  double lr;
  double weight_decay;
  double first_correction;
  double deviation_correction;
};

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "meshgrad/kernels/cpu/optimizer.cc"
#include "meshgrad/kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace meshgrad::kernels::cpu::HWY_NAMESPACE {
namespace {

template <class T>
void sgd_run(const UpdateRun<T> run) {
  for_each_vector<T>(run.count, [&](auto at) MESHGRAD_VECTOR_BODY {
    const Vec<T> p = at.load(run.parameter);
    Vec<T> d = hn::MulAdd(p, splat<T>(run.weight_decay), hn::Mul(at.load(run.grad), splat<T>(run.grad_scale)));
    if (run.first != nullptr) {
      d = hn::MulAdd(at.load(run.first), splat<T>(run.beta1), d);
      at.store(d, run.first);
    }
    at.store(hn::NegMulAdd(d, splat<T>(run.lr), p), run.parameter);
  });
}

template <Rule kRule, class T>
void adam_run(const UpdateRun<T> run) {
  for_each_vector<T>(run.count, [&](auto at) MESHGRAD_VECTOR_BODY {
    Vec<T> first = at.load(run.first);
    Vec<T> second = at.load(run.second);
    const Vec<T> p = at.load(run.parameter);
    if constexpr (kRule != Rule::kLambApply) {
      const Vec<T> g = hn::Mul(at.load(run.grad), splat<T>(run.grad_scale));
      first = hn::MulAdd(first, splat<T>(run.beta1), hn::Mul(g, splat<T>(1 - run.beta1)));
      second = hn::MulAdd(second, splat<T>(run.beta2), hn::Mul(hn::Mul(g, splat<T>(1 - run.beta2)), g));
      at.store(first, run.first);
      at.store(second, run.second);
    }
    const Vec<T> deviation = hn::MulAdd(hn::Sqrt(second), splat<T>(run.deviation_correction), splat<T>(run.eps));
    const Vec<T> ratio = hn::Div(hn::Mul(first, splat<T>(run.first_correction)), deviation);
    const Vec<T> u = hn::MulAdd(p, splat<T>(run.weight_decay), ratio);
    if constexpr (kRule == Rule::kLambMoments) {
      at.store(u, run.direction);
    } else {
      at.store(hn::NegMulAdd(u, splat<T>(run.lr), p), run.parameter);
    }
  });
}

template <class T>
void update_run(Rule rule, const UpdateRun<T>& run) {
  if (rule == Rule::kSgd) return sgd_run(run);
  if (rule == Rule::kAdamW) return adam_run<Rule::kAdamW>(run);
  if (rule == Rule::kLambMoments) return adam_run<Rule::kLambMoments>(run);
  adam_run<Rule::kLambApply>(run);
}

template <class T>
double sum_squares_run(const T* x, std::int64_t count) {
  const std::int64_t whole = count - count % kLanes<double>;
  double total = sum_of<double>(whole, [&](auto at) MESHGRAD_VECTOR_BODY {
    const auto elements = hn::LoadU(hn::Rebind<T, Tag<double>>(), x + at.index);
    if constexpr (std::is_same_v<T, float>) {
      const Vec<double> wide = hn::PromoteTo(Tag<double>(), elements);
      return hn::Mul(wide, wide);
    } else {
      return hn::Mul(elements, elements);
    }
  });
  for (const double element : std::span(x + whole, x + count)) total += element * element;
  return total;
}

}  // namespace
}  // namespace meshgrad::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshgrad::kernels::cpu {
namespace {

constexpr std::int64_t kChunk = 4 * kStagedRun;

struct Chunk {
  std::size_t tensor;
  std::int64_t first;
  std::int64_t count;
  std::int64_t number;
};

// The elements of a list of tensors, cut so that threads share them evenly whatever the tensors' sizes.
class Chunks {
 public:
  template <class Item, class SizeOf>
  Chunks(std::span<const Item> items, const SizeOf& size_of) {
    for (const Item& item : items) {
      sizes_.push_back(size_of(item));
      elements_ += sizes_.back();
      starts_.push_back(starts_.back() + ceil_div(sizes_.back(), kChunk));
    }
  }

  template <class Body>
  void for_each(const Body& body) const {
    if (elements_ == 0) return;
    parallel_for(starts_.back(), elements_ / starts_.back(), [&](std::int64_t first, std::int64_t last) {
      std::size_t tensor = 0;
      for (std::int64_t number = first; number < last; ++number) {
        while (number >= starts_[tensor + 1]) ++tensor;
        const std::int64_t start = (number - starts_[tensor]) * kChunk;
        body(Chunk{tensor, start, std::min(kChunk, sizes_[tensor] - start), number});
      }
    });
  }

  // `body(chunk, sums)` writes `width` numbers, which are added up in order into totals[tensors, width].
  template <class Body>
  void sum(int width, double* totals, const Body& body) const {
    std::vector<double> sums(starts_.back() * width);
    for_each([&](const Chunk& chunk) { body(chunk, &sums[chunk.number * width]); });
    for (std::size_t tensor = 0; tensor < sizes_.size(); ++tensor, totals += width) {
      std::fill_n(totals, width, 0.0);
      for (std::int64_t i = starts_[tensor] * width; i < starts_[tensor + 1] * width; ++i) totals[i % width] += sums[i];
    }
  }

 private:
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> starts_{0};
  std::int64_t elements_ = 0;
};

Chunks chunks_of(const Update& update) {
  return {update.slots, [](const UpdateSlot& slot) { return slot.parameter.numel(); }};
}

Chunks chunks_of(std::span<const DenseTensor> tensors) {
  return {tensors, [](In tensor) { return tensor.numel(); }};
}

double grad_scale_of(const Update& update) {
  return update.grad_scale.defined() ? *update.grad_scale.data<double>() : 1;
}

template <class T>
double sum_squares_of(const T* x, std::int64_t count) {
  return MESHGRAD_BEST_FOR(T, sum_squares_run)(x, count);
}

// `norms` gets the sums of squares that LAMB's first half needs.
template <class T>
void update_chunk(Rule rule, const Update& update, const Chunk& chunk, double trust, double* norms) {
  const UpdateSlot& slot = update.slots[chunk.tensor];
  const double step = *slot.steps.data<double>() + 1;
  Staged<T> weights(slot.master.defined() ? slot.master : slot.parameter);
  Staged<T> grad(slot.grad);
  alignas(64) T direction[kChunk];
  const UpdateRun<T> run{.count = chunk.count,
                         .parameter = weights.read(chunk.first, chunk.count),
                         .grad = grad.read(chunk.first, chunk.count),
                         .first = Staged<T>(slot.first).read(chunk.first, chunk.count),
                         .second = Staged<T>(slot.second).read(chunk.first, chunk.count),
                         .direction = direction,
                         .grad_scale = grad_scale_of(update),
                         .beta1 = update.beta1,
                         .beta2 = update.beta2,
                         .eps = update.eps,
                         .lr = slot.lr * trust,
                         .weight_decay = slot.weight_decay,
                         .first_correction = 1 / (1 - std::pow(update.beta1, step)),
                         .deviation_correction = 1 / std::sqrt(1 - std::pow(update.beta2, step))};
  MESHGRAD_BEST_FOR(T, update_run)(rule, run);
  if (rule == Rule::kLambMoments) {
    norms[0] = sum_squares_of<T>(run.parameter, chunk.count);
    norms[1] = sum_squares_of<T>(direction, chunk.count);
    return;
  }
  weights.commit();
  if (slot.master.defined()) {
    narrow(slot.master.data<float>() + chunk.first, slot.parameter.dtype(), address_of(slot.parameter, chunk.first),
           chunk.count);
  }
}

void update_chunk(Rule rule, const Update& update, const Chunk& chunk, double trust, double* norms) {
  visit_wide(update.slots[chunk.tensor].parameter.dtype(),
             [&]<class T>() { update_chunk<T>(rule, update, chunk, trust, norms); });
}

double trust_of(const double* norms) {
  return norms[0] == 0 || norms[1] == 0 ? 1 : std::sqrt(norms[0]) / std::sqrt(norms[1]);
}

// `norms` is for LAMB alone.
void take_step(Rule rule, const Update& update, const double* norms) {
  if (!std::isfinite(grad_scale_of(update))) return;
  chunks_of(update).for_each([&](const Chunk& chunk) {
    update_chunk(rule, update, chunk, norms == nullptr ? 1 : trust_of(norms + 2 * chunk.tensor), nullptr);
  });
  for (const UpdateSlot& slot : update.slots) ++*slot.steps.data<double>();
}

void sgd_on_cpu(const Update& update) { take_step(Rule::kSgd, update, nullptr); }
void adamw_on_cpu(const Update& update) { take_step(Rule::kAdamW, update, nullptr); }
void lamb_apply_on_cpu(const Update& update, In norms) { take_step(Rule::kLambApply, update, norms.data<double>()); }

void lamb_moments_on_cpu(const Update& update, Out norms) {
  const bool skipped = !std::isfinite(grad_scale_of(update));
  chunks_of(update).sum(2, norms.data<double>(), [&](const Chunk& chunk, double* sums) {
    if (!skipped) update_chunk(Rule::kLambMoments, update, chunk, 1, sums);
  });
}

void sum_squares_on_cpu(std::span<const DenseTensor> tensors, Out out) {
  chunks_of(tensors).sum(1, out.data<double>(), [&](const Chunk& chunk, double* sum) {
    In x = tensors[chunk.tensor];
    visit_wide(x.dtype(),
               [&]<class T>() { *sum = sum_squares_of<T>(Staged<T>(x).read(chunk.first, chunk.count), chunk.count); });
  });
}

void scale_all_on_cpu(std::span<const DenseTensor> tensors, In factor) {
  const double value = *factor.data<double>();
  // Clipping usually finds nothing to clip.
  if (value == 1) return;
  for (In x : tensors) binary_scalar(Binary::kMul, x, value, Side::kRight, x);
}

void accumulate_on_cpu(In x, Out total) {
  const BinaryRun add = run_for(Binary::kAdd, total.dtype());
  visit_wide(total.dtype(), [&]<class T>() {
    parallel_for(total.numel(), 1, [&](std::int64_t first, std::int64_t last) {
      Staged<T> terms(x);
      Staged<T> sums(total);
      for (; first < last; first += kStagedRun) {
        const std::int64_t count = std::min(kStagedRun, last - first);
        T* sum = sums.read(first, count);
        add(sum, 1, terms.read(first, count), 1, sum, count);
        sums.commit();
      }
    });
  });
}

const bool kAdded =
    sgd.implement(Device::kCpu, sgd_on_cpu) && adamw.implement(Device::kCpu, adamw_on_cpu) &&
    lamb_moments.implement(Device::kCpu, lamb_moments_on_cpu) &&
    lamb_apply.implement(Device::kCpu, lamb_apply_on_cpu) && sum_squares.implement(Device::kCpu, sum_squares_on_cpu) &&
    scale_all.implement(Device::kCpu, scale_all_on_cpu) && accumulate.implement(Device::kCpu, accumulate_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
#endif
