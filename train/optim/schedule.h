// Learning-rate schedules, as factors for Optimizer::set_lr_factor. Steps count from 0. Each rises in a line to 1 over
// the first `warmup` steps.
#pragma once

#include <cstdint>

namespace meshgrad::optim {

double constant_schedule(std::int64_t step, std::int64_t warmup = 0);

// These then fall to `last` at the last of `steps`, and stay there.
double linear_schedule(std::int64_t step, std::int64_t steps, std::int64_t warmup = 0, double last = 0);
double cosine_schedule(std::int64_t step, std::int64_t steps, std::int64_t warmup = 0, double last = 0);

}  // namespace meshgrad::optim
