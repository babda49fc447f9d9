#include "meshgrad/train/pipeline/schedule.h"

#include <algorithm>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::pipeline {
namespace {

using internal::fail;

constexpr std::int64_t kMostActions = 1 << 24;

std::string name_of(const Action& action) {
  return internal::text(action.backward ? 'B' : 'F', action.chunk, '.', action.microbatch);
}

void check_counts(std::int64_t stages, int chunks, int microbatches) {
  if (stages < 1 || chunks < 1 || microbatches < 1 || stages * chunks > kMostActions / microbatches) {
    fail("a pipeline needs at least 1 each of stages, chunks and micro-batches, and their product at most ",
         kMostActions, ", but it has ", stages, ", ", chunks, " and ", microbatches);
  }
}

std::vector<Action> actions_of(ScheduleKind kind, int stage, int p, int v, int m) {
  // A round of micro-batches goes through each of the stage's chunks before the next round starts.
  const int round = kind == ScheduleKind::kGPipe || v == 1 ? m : p;
  const auto nth = [&](bool backward, int k) -> Action {
    const int turn = k / round % v;
    return {backward, (backward ? v - 1 - turn : turn) * p + stage, k / (round * v) * round + k % round};
  };
  const int later_stages = p - 1 - stage;
  int warmup = v == 1 ? later_stages : 2 * later_stages + (v - 1) * p;
  if (kind == ScheduleKind::kGPipe || warmup > m * v) warmup = m * v;
  std::vector<Action> actions;
  for (int k = 0; k < m * v + warmup; ++k) {
    if (k < m * v) actions.push_back(nth(false, k));
    if (k >= warmup) actions.push_back(nth(true, k - warmup));
  }
  return actions;
}

class Simulator {
 public:
  explicit Simulator(const Schedule& schedule)
      : schedule_(schedule),
        stages_(static_cast<int>(schedule.stages.size())),
        chunks_(stages_ * schedule.chunks),
        done_(2 * static_cast<std::size_t>(chunks_) * schedule.microbatches),
        live_(stages_) {
    result_.finish.resize(stages_);
  }

  Simulation run() && {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < stages_; ++stage) {
        while (advance(stage)) moved = true;
      }
    }
    std::int64_t end = 0;
    for (int stage = 0; stage < stages_; ++stage) {
      const std::vector<std::int64_t>& finish = result_.finish[stage];
      if (finish.size() < schedule_.stages[stage].size()) {
        fail("the schedule would deadlock: stage ", stage, " waits for ever to run ",
             name_of(schedule_.stages[stage][finish.size()]));
      }
      if (!finish.empty()) end = std::max(end, finish.back());
    }
    check_complete();
    result_.idle = end * stages_ - result_.busy;
    return std::move(result_);
  }

 private:
  // When the action finished, or 0.
  std::int64_t& done(const Action& a) {
    return done_[(std::size_t{a.backward} * chunks_ + a.chunk) * schedule_.microbatches + a.microbatch];
  }

  bool advance(int stage) {
    std::vector<std::int64_t>& finish = result_.finish[stage];
    if (finish.size() == schedule_.stages[stage].size()) return false;
    const Action a = schedule_.stages[stage][finish.size()];
    if (a.chunk < 0 || a.chunk >= chunks_ || a.chunk % stages_ != stage || a.microbatch < 0 ||
        a.microbatch >= schedule_.microbatches || done(a) != 0) {
      fail("the schedule gives stage ", stage, ' ', name_of(a), ", which is not its own or comes twice");
    }
    std::int64_t start = finish.empty() ? 0 : finish.back();
    if (a.backward || a.chunk > 0) {
      const bool turns = a.backward && a.chunk == chunks_ - 1;
      const std::int64_t ready = done(turns ? Action{false, a.chunk, a.microbatch}
                                            : Action{a.backward, a.chunk + (a.backward ? 1 : -1), a.microbatch});
      if (ready == 0) return false;
      start = std::max(start, ready);
    }
    const int cost = a.backward ? 2 : 1;
    finish.push_back(done(a) = start + cost);
    result_.busy += cost;
    result_.most_live = std::max(result_.most_live, live_[stage] += a.backward ? -1 : 1);
    return true;
  }

  void check_complete() {
    const bool trains =
        std::any_of(done_.begin() + std::ssize(done_) / 2, done_.end(), [](std::int64_t time) { return time != 0; });
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      for (int microbatch = 0; microbatch < schedule_.microbatches; ++microbatch) {
        const Action last{trains, chunk, microbatch};
        if (done(last) == 0) fail("the schedule leaves out ", name_of(last));
      }
    }
  }

  const Schedule& schedule_;
  int stages_;
  int chunks_;
  std::vector<std::int64_t> done_;
  std::vector<int> live_;
  Simulation result_;
};

}  // namespace

Schedule make_schedule(ScheduleKind kind, int stages, int chunks, int microbatches) {
  check_counts(stages, chunks, microbatches);
  if (kind == ScheduleKind::k1F1B && chunks > 1 && microbatches % stages != 0) {
    fail("the interleaved schedule needs the micro-batches to be a multiple of the ", stages, " stages, but there are ",
         microbatches, "; use ", std::max(1, (microbatches + (stages - 1) / 2) / stages) * stages);
  }
  Schedule schedule{chunks, microbatches};
  for (int stage = 0; stage < stages; ++stage)
    schedule.stages.push_back(actions_of(kind, stage, stages, chunks, microbatches));
  return schedule;
}

Simulation simulate(const Schedule& schedule) {
  check_counts(std::ssize(schedule.stages), schedule.chunks, schedule.microbatches);
  return Simulator(schedule).run();
}

std::ostream& operator<<(std::ostream& out, const Schedule& schedule) {
  for (std::size_t stage = 0; stage < schedule.stages.size(); ++stage) {
    out << (stage == 0 ? "" : "\n") << "stage " << stage << ':';
    for (const Action& action : schedule.stages[stage]) out << ' ' << name_of(action);
  }
  return out;
}

}  // namespace meshgrad::pipeline
