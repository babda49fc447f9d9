#include "meshgrad/train/optim/schedule.h"

#include <cmath>
#include <numbers>

namespace meshgrad::optim {
namespace {

// From 0 at the end of the warm-up to 1 at the last step.
double decayed_share(std::int64_t step, std::int64_t steps, std::int64_t warmup) {
  if (step <= warmup) return 0;
  return step >= steps - 1 ? 1 : static_cast<double>(step - warmup) / static_cast<double>(steps - 1 - warmup);
}

}  // namespace

double constant_schedule(std::int64_t step, std::int64_t warmup) {
  return step < warmup ? static_cast<double>(step + 1) / static_cast<double>(warmup) : 1;
}

double linear_schedule(std::int64_t step, std::int64_t steps, std::int64_t warmup, double last) {
  return constant_schedule(step, warmup) * std::lerp(1.0, last, decayed_share(step, steps, warmup));
}

double cosine_schedule(std::int64_t step, std::int64_t steps, std::int64_t warmup, double last) {
  const double fallen = (1 - std::cos(std::numbers::pi * decayed_share(step, steps, warmup))) / 2;
  return constant_schedule(step, warmup) * std::lerp(1.0, last, fallen);
}

}  // namespace meshgrad::optim
