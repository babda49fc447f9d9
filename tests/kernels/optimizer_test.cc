#include "meshgrad/kernels/internal/optimizer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/fixture.h"

namespace meshgrad::kernels::test {
namespace {

enum class Rule { kPlainSgd, kSgd, kAdamW, kLamb };

double squares(const Values& x) { return std::inner_product(x.begin(), x.end(), x.begin(), 0.0); }

// A slot after one update.
struct Updated {
  Updated(Rule rule, const Update& update, const UpdateSlot& slot)
      : p(values(slot.master.defined() ? slot.master : slot.parameter)),
        first(slot.first.defined() ? values(slot.first) : Values(p.size())),
        second(slot.second.defined() ? values(slot.second) : Values(p.size())),
        steps(values(slot.steps)[0] + 1) {
    Values u = values(slot.grad);
    const double scale = update.grad_scale.defined() ? values(update.grad_scale)[0] : 1;
    for (std::size_t i = 0; i < p.size(); ++i) {
      const double g = u[i] * scale;
      if (rule <= Rule::kSgd) {
        u[i] = first[i] = update.beta1 * first[i] + g + slot.weight_decay * p[i];
        continue;
      }
      first[i] = update.beta1 * first[i] + (1 - update.beta1) * g;
      second[i] = update.beta2 * second[i] + (1 - update.beta2) * g * g;
      const double deviation = std::sqrt(second[i] / (1 - std::pow(update.beta2, steps))) + update.eps;
      u[i] = first[i] / (1 - std::pow(update.beta1, steps)) / deviation + slot.weight_decay * p[i];
    }
    const double trust = rule == Rule::kLamb && squares(p) > 0 ? std::sqrt(squares(p) / squares(u)) : 1;
    for (std::size_t i = 0; i < p.size(); ++i) p[i] -= slot.lr * trust * u[i];
  }

  Values p, first, second;
  double steps;
};

void run(Rule rule, const Update& update, Out norms) {
  if (rule <= Rule::kSgd) return sgd(update);
  if (rule == Rule::kAdamW) return adamw(update);
  lamb_moments(update, norms);
  lamb_apply(update, norms);
}

TEST_P(Kernels, UpdatesOfAListOfMixedSlots) {
  for (const Rule rule : {Rule::kPlainSgd, Rule::kSgd, Rule::kAdamW, Rule::kLamb}) {
    std::vector<UpdateSlot> slots;
    const auto add = [&](std::int64_t count, DType dtype, DType grad_dtype, double size) {
      UpdateSlot slot{.parameter = random({count}, dtype, -size, size), .grad = random({count}, grad_dtype)};
      if (dtype != wide(dtype)) slot.master = random({count}, DType::kFloat32);
      if (rule >= Rule::kSgd) slot.first = random({count}, wide(dtype));
      if (rule >= Rule::kAdamW) slot.second = random({count}, wide(dtype), 0.1, 1);
      slot.steps = random({1}, DType::kFloat64, slots.size(), slots.size());
      slot.lr = 0.1;
      slot.weight_decay = 0.05;
      slots.push_back(slot);
    };
    for (const DType dtype : kFloats) add(83, dtype, dtype, 1);
    add(0, DType::kFloat32, DType::kFloat32, 1);
    add(5, DType::kFloat32, DType::kFloat32, 0);
    add(8200, DType::kBFloat16, DType::kFloat32, 1);
    add(rule == Rule::kLamb ? 70001 : 3, DType::kFloat32, DType::kFloat32, 1);
    Update update{slots, 0.9, 0.99, 1e-3};
    if (rule != Rule::kPlainSgd) update.grad_scale = tensor({1}, DType::kFloat64, {0.7});
    std::vector<Updated> expected;
    expected.reserve(slots.size());
    for (const UpdateSlot& slot : slots) expected.emplace_back(rule, update, slot);
    const DenseTensor norms = blank({std::ssize(slots), 2}, DType::kFloat64);
    run(rule, update, norms);

    // A second update that is skipped must leave the results of the first.
    update.grad_scale = tensor({1}, DType::kFloat64, {rule == Rule::kAdamW ? kInf : kNan});
    run(rule, update, norms);
    EXPECT_TRUE(rule != Rule::kLamb || equals(norms, Values(norms.numel())));
    for (std::size_t i = 0; i < slots.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "rule " << static_cast<int>(rule) << " slot " << i);
      EXPECT_TRUE(near(slots[i].parameter, expected[i].p));
      EXPECT_TRUE(!slots[i].master.defined() || near(slots[i].master, expected[i].p));
      EXPECT_TRUE(!slots[i].first.defined() || near(slots[i].first, expected[i].first));
      EXPECT_TRUE(!slots[i].second.defined() || near(slots[i].second, expected[i].second));
      EXPECT_TRUE(equals(slots[i].steps, {expected[i].steps}));
    }
  }
}

TEST_P(Kernels, SumsOfSquaresAndScaling) {
  std::vector tensors = {random({70001}, DType::kFloat32, -3e38, 3e38), blank({0}, DType::kFloat32)};
  for (const DType dtype : kFloats) tensors.push_back(random({83}, dtype));
  Values sums;
  std::vector<Values> scaled;
  for (const DenseTensor& x : tensors) {
    sums.push_back(squares(values(x)));
    for (double& value : scaled.emplace_back(values(x))) value *= 0.3;
  }
  const DenseTensor out = blank({std::ssize(tensors)}, DType::kFloat64);
  sum_squares(tensors, out);
  EXPECT_TRUE(near(out, sums, 1000));
  scale_all(tensors, tensor({1}, DType::kFloat64, {0.3}));
  for (std::size_t i = 0; i < tensors.size(); ++i) EXPECT_TRUE(near(tensors[i], scaled[i]));
}

TEST_P(Kernels, AccumulatesIntoTheSameOrTheWideDType) {
  for (const DType dtype : kFloats) {
    for (const DType total_dtype : {dtype, wide(dtype)}) {
      const DenseTensor x = random({2100}, dtype);
      const DenseTensor total = random({2100}, total_dtype);
      Values expected = values(total);
      std::ranges::transform(expected, values(x), expected.begin(), std::plus());
      accumulate(x, total);
      EXPECT_TRUE(near(total, expected, 1));
    }
  }
}

}  // namespace
}  // namespace meshgrad::kernels::test
