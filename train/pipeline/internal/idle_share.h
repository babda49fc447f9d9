#pragma once

#include "meshgrad/train/pipeline/schedule.h"

namespace meshgrad::internal {

// Idle time over all the stages' time, if each chunk's forward takes its cost and its backward twice that.
double idle_share(const pipeline::Schedule& schedule, const std::vector<double>& chunk_costs);

}  // namespace meshgrad::internal
