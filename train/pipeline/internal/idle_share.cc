#include "meshgrad/train/pipeline/internal/idle_share.h"

#include <algorithm>

namespace meshgrad::internal {

double idle_share(const pipeline::Schedule& schedule, const std::vector<double>& chunk_costs) {
  // In the order in which they finish at equal costs, each action comes after all that it waits for.
  const pipeline::Simulation simulation = pipeline::simulate(schedule);
  std::vector<std::pair<std::int64_t, pipeline::Action>> actions;
  for (std::size_t stage = 0; stage < schedule.stages.size(); ++stage) {
    for (std::size_t i = 0; i < schedule.stages[stage].size(); ++i)
      actions.emplace_back(simulation.finish[stage][i], schedule.stages[stage][i]);
  }
  std::ranges::sort(actions, {}, [](const auto& timed) { return timed.first; });

  std::vector<double> stage_free(schedule.stages.size());
  std::vector<double> microbatch_ready(schedule.microbatches);
  double busy = 0;
  for (const auto& [unused, action] : actions) {
    const double cost = chunk_costs[action.chunk] * (action.backward ? 2 : 1);
    double& stage = stage_free[action.chunk % stage_free.size()];
    stage = microbatch_ready[action.microbatch] = std::max(stage, microbatch_ready[action.microbatch]) + cost;
    busy += cost;
  }
  const double total = std::ranges::max(stage_free) * static_cast<double>(stage_free.size());
  return total > busy ? (total - busy) / total : 0;
}

}  // namespace meshgrad::internal
