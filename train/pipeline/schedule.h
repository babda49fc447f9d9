// Pipeline schedules, as plain data. With p stages of v chunks each, chunk c lives on stage c mod p.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

namespace meshgrad::pipeline {

enum class ScheduleKind : std::uint8_t {
  kGPipe,  // all forwards, then all backwards
  // One forward, one backward, so that live activations do not grow with the micro-batches. With several chunks a stage
  // it is the interleaved virtual pipeline, which needs the micro-batches to be a multiple of the stages.
  k1F1B,
};

struct Action {
  bool backward = false;
  int chunk = 0;
  int microbatch = 0;

  bool operator==(const Action&) const = default;
};

struct Schedule {
  int chunks = 1;  // on each stage
  int microbatches = 1;
  std::vector<std::vector<Action>> stages;  // what each computes, in order
};

// A setting that cannot work is refused, with the nearest that does.
Schedule make_schedule(ScheduleKind kind, int stages, int chunks, int microbatches);

// How a schedule runs if a forward takes 1 unit of time, a backward 2 and a transfer none.
struct Simulation {
  std::vector<std::vector<std::int64_t>> finish;  // of each stage's actions
  std::int64_t busy = 0;                          // summed over stages
  std::int64_t idle = 0;
  int most_live = 0;  // the most forwards on any stage that await their backward
};

// Throws if the schedule would deadlock, or if it leaves out or repeats an action. It may have no backwards at all.
Simulation simulate(const Schedule& schedule);

// Prints a line for each stage, such as "stage 0: F0.0 F0.1 B0.0 B0.1", with the chunk before the micro-batch.
std::ostream& operator<<(std::ostream& out, const Schedule& schedule);

}  // namespace meshgrad::pipeline
