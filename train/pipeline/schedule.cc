// The built-in schedules. Throughout, there are p stages of v chunks each, and m micro-batches.
#include "meshgrad/train/pipeline/schedule.h"

#include <algorithm>
#include <deque>
#include <ostream>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/train/pipeline/internal/schedule_size.h"

namespace meshgrad::pipeline {
namespace {

using internal::fail;
using Actions = std::vector<Action>;

// A stage's forwards or backwards, in order. The micro-batches go in rounds, and a round passes through all the stage's
// chunks before the next one starts: upwards in forward, and downwards in backward. For stage 0 of 2, with two chunks
// and rounds of two, the forwards are F0.0 F0.1 F2.0 F2.1 F0.2 F0.3 F2.2 F2.3.
Actions in_rounds(bool backward, int stage, int p, int v, int m, int round) {
  Actions actions;
  for (int first = 0; first < m; first += round) {
    for (int turn = 0; turn < v; ++turn) {
      const int chunk = (backward ? v - 1 - turn : turn) * p + stage;
      for (int i = 0; i < round; ++i) actions.push_back({backward, chunk, first + i});
    }
  }
  return actions;
}

// `warmup` forwards, then a forward and a backward by turns, and then the backwards that are left.
Actions alternate(const Actions& forwards, const Actions& backwards, int warmup) {
  const int count = static_cast<int>(forwards.size());
  warmup = std::min(warmup, count);
  Actions actions(forwards.begin(), forwards.begin() + warmup);
  for (int i = 0; i < count; ++i) {
    if (warmup + i < count) actions.push_back(forwards[warmup + i]);
    actions.push_back(backwards[i]);
  }
  return actions;
}

// All forwards, then all backwards. With one chunk and m = 3, every stage runs F0 F1 F2 B0 B1 B2, by micro-batch.
Actions gpipe(int stage, int p, int v, int m) {
  return alternate(in_rounds(false, stage, p, v, m, m), in_rounds(true, stage, p, v, m, m), m * v);
}

// A stage warms up for as long as the first micro-batch takes to come back. With one chunk that is a forward for each
// later stage, so for p = 3 and m = 4, by micro-batch:
//   stage 0: F0 F1 F2 B0 F3 B1 B2 B3
//   stage 1: F0 F1 B0 F2 B1 F3 B2 B3
//   stage 2: F0 B0 F1 B1 F2 B2 F3 B3
// With several, a round of p micro-batches must first pass all the stage's chunks but the last, and each later stage
// counts twice, for the way there and the way back.
Actions one_forward_one_backward(int stage, int p, int v, int m) {
  const int later_stages = p - 1 - stage;
  const bool interleaves = v > 1;
  const int round = interleaves ? p : m;
  const int warmup = interleaves ? (v - 1) * p + 2 * later_stages : later_stages;
  return alternate(in_rounds(false, stage, p, v, m, round), in_rounds(true, stage, p, v, m, round), warmup);
}

// Splits each backward, and puts its W after the B that comes `delay` later. The last stages finish their Bs first, so
// they keep the most Ws for the time in which they would idle. Stage 1 above becomes
//   F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3.
Actions with_delayed_weights(const Actions& whole, int delay) {
  Actions actions;
  std::deque<Action> owed;
  for (const Action& action : whole) {
    actions.push_back(action);
    if (action.backward) owed.push_back({true, action.chunk, action.microbatch, /*weights=*/true});
    for (; std::ssize(owed) > delay; owed.pop_front()) actions.push_back(owed.front());
  }
  actions.insert(actions.end(), owed.begin(), owed.end());
  return actions;
}

// A micro-batch goes down the stages through the chunks called `down`, and comes back up through those called `up`. For
// p = 2 and m = 3, by chunk, with the warm-up, the steady state and the end set apart:
//   stage 0: F0 F0 F0 F3 B3 W3 F3 B3 W3 | B0 W0 F3 B3 W3    | B0 W0 B0 W0
//   stage 1: F1 F2 F1 F2 B2 W2          | F1 B1 W1 F2 B2 W2 | B1 B2 B1 W1 W2 W1
Actions v_shape(int stage, int p, int m) {
  // The next action of one kind on one chunk.
  Action forward_down{false, stage};
  Action inputs_down{true, stage};
  Action weights_down{true, stage, 0, true};
  Action forward_up{false, 2 * p - 1 - stage};
  Action inputs_up{true, forward_up.chunk};
  Action weights_up{true, forward_up.chunk, 0, true};
  Actions actions;
  // The phases need 2p - 1 micro-batches. With fewer, the missing ones are left out of that order, which cannot make it
  // deadlock.
  const int planned = std::max(m, 2 * p - 1);
  const auto repeat = [&](int times, std::initializer_list<Action*> pattern) {
    for (int i = 0; i < times; ++i) {
      for (Action* next : pattern) {
        if (next->microbatch < m) actions.push_back(*next);
        ++next->microbatch;
      }
    }
  };
  // Warm up until the first micro-batch has turned at the last stage and come back, and then until its gradient has.
  repeat(2 * (p - stage) - 1, {&forward_down});
  repeat(stage, {&forward_up, &forward_down});
  repeat(p - stage, {&forward_up, &inputs_up, &weights_up});
  // The steady state, in which no stage idles.
  repeat(planned - p, {&forward_down, &inputs_down, &weights_down, &forward_up, &inputs_up, &weights_up});
  // Hurry the last gradients back to stage 0, and fill the waits with Ws.
  repeat(stage, {&inputs_down, &inputs_up});
  repeat(p - stage, {&inputs_down, &weights_down});
  repeat(stage, {&weights_up});
  repeat(stage, {&weights_down});
  return actions;
}

// What one stage computes, in order. Each kind's function above has a worked example.
Actions actions_of(ScheduleKind kind, int stage, int p, int v, int m) {
  switch (kind) {
    case ScheduleKind::kGPipe:
      return gpipe(stage, p, v, m);
    case ScheduleKind::k1F1B:
      return one_forward_one_backward(stage, p, v, m);
    case ScheduleKind::kZbH1:
      return with_delayed_weights(one_forward_one_backward(stage, p, v, m), stage);
    case ScheduleKind::kZbV:
      return v_shape(stage, p, m);
  }
  fail("there is no pipeline schedule of the kind ", static_cast<int>(kind));
}

}  // namespace

int Schedule::stage_of(int chunk) const {
  const int p = static_cast<int>(stages.size());
  if (chunk < 0 || chunk >= std::int64_t{p} * chunks)
    fail("stage_of: a schedule of ", p, " stages of ", chunks, " chunks has no chunk ", chunk);
  return v_shaped && chunk / p == 1 ? 2 * p - 1 - chunk : chunk % p;
}

bool Schedule::splits_backward() const {
  return std::ranges::any_of(stages, [](const Actions& own) { return std::ranges::any_of(own, &Action::weights); });
}

Schedule make_schedule(ScheduleKind kind, int stages, int chunks, int microbatches) {
  const bool v_shaped = kind == ScheduleKind::kZbV;
  if (v_shaped && chunks > 2) fail("the schedule zb_v has 2 chunks on each stage, so it cannot have ", chunks);
  if (v_shaped && chunks == 1) chunks = 2;
  internal::check_schedule_size(stages, chunks, microbatches);
  const bool interleaves = chunks > 1 && (kind == ScheduleKind::k1F1B || kind == ScheduleKind::kZbH1);
  if (interleaves && microbatches % stages != 0) {
    fail("the interleaved schedule", kind == ScheduleKind::kZbH1 ? " zb_h1" : "",
         " needs the micro-batches to be a multiple of the ", stages, " stages, but there are ", microbatches, "; use ",
         std::max(1, (microbatches + (stages - 1) / 2) / stages) * stages);
  }
  Schedule schedule{.chunks = chunks, .microbatches = microbatches, .v_shaped = v_shaped};
  for (int stage = 0; stage < stages; ++stage)
    schedule.stages.push_back(actions_of(kind, stage, stages, chunks, microbatches));
  return schedule;
}

std::ostream& operator<<(std::ostream& out, const Action& action) {
  return out << (action.weights ? 'W' : (action.backward ? 'B' : 'F')) << action.chunk << '.' << action.microbatch;
}

std::ostream& operator<<(std::ostream& out, const Schedule& schedule) {
  for (std::size_t stage = 0; stage < schedule.stages.size(); ++stage) {
    out << (stage == 0 ? "" : "\n") << "stage " << stage << ':';
    for (const Action& action : schedule.stages[stage]) out << ' ' << action;
  }
  return out;
}

}  // namespace meshgrad::pipeline
