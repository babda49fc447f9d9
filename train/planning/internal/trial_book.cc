#include "meshgrad/train/planning/internal/trial_book.h"

#include <algorithm>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/train/planning/internal/replay.h"

namespace meshgrad::internal {
namespace {

using planning::Candidate;

int settings_in_use(const Candidate& c) {
  const auto axes =
      std::ranges::count_if(c.mesh, [](const MeshAxis& axis) { return axis.size > 1 && axis.name != "dp"; });
  return static_cast<int>(axes) + c.zero + c.sequence_parallel + c.recompute + (c.pipeline.microbatches > 1) +
         (c.pipeline.schedule != pipeline::ScheduleKind::k1F1B) + (c.pipeline.chunks > 1);
}

// Idle time over busy time, if the layers all cost the same.
double bubbles_of(const Candidate& candidate, int layers) {
  const int stages = size_along(candidate.mesh, "pp");
  if (stages == 1) return 0;
  const pipeline::PipelineOptions& split = candidate.pipeline;
  const pipeline::Timing timing = time_schedule(make_schedule(split.schedule, stages, split.chunks, split.microbatches),
                                                std::vector<pipeline::ChunkCost>(stages * split.chunks));
  const int most_layers = (layers + stages - 1) / stages;
  return (1 + timing.idle / timing.busy) * most_layers * stages / layers - 1;
}

}  // namespace

bool Verdict::is_better_than(const Verdict& other) const {
  const auto order = [](const Verdict& v) { return std::tuple(v.is_refused(), v.fits ? 0 : v.needed_bytes, v.score); };
  return order(*this) < order(other);
}

TrialBook::TrialBook(const planning::Machine& machine, const planning::SearchOptions& options,
                     const planning::BuildStep& build)
    : machine_(machine),
      options_(options),
      build_(build),
      memory_limit_(options.memory_limit > 0 ? options.memory_limit : machine.memory_bytes) {
  if (is_dry_run()) fail("search: it makes dry runs of its own, so it cannot be called inside a DryRun");
}

Recording TrialBook::play(const Candidate& candidate, int rank) {
  // In kernel calls: about what it takes to start a dry run, to make a parameter and to play a transfer.
  constexpr std::int64_t kRun = 5000;
  constexpr std::int64_t kParameter = 50;
  constexpr std::int64_t kTransfer = 4;
  effort_ += kRun;
  Recording recording = record(machine_, options_.ranks, rank, [&] { return build_(candidate); });
  effort_ += recording.kernel_calls + kParameter * std::ssize(recording.parameters) +
             kTransfer * std::ssize(recording.transfers);
  // Sharded parameters are packed piece by piece.
  for (const TransferWork& work : recording.transfers) {
    const bool has_pieces = work.kind == TransferKind::kAllGather || work.kind == TransferKind::kReduceScatter;
    if (candidate.zero == 3 && has_pieces) effort_ += std::ssize(*work.group);
  }
  return recording;
}

planning::Forecast TrialBook::quick_forecast(const Candidate& candidate) {
  const std::vector<int> stages = first_ranks_along(candidate.mesh, "pp");
  planning::Forecast both;
  for (const int rank : {stages.front(), stages.back()}) {
    const Recording recording = play(candidate, rank);
    const planning::Forecast alone = replay(machine_, {&recording, 1});
    const double idle = recording.compute_seconds * bubbles_of(candidate, options_.layers);
    both.seconds = std::max(both.seconds, alone.seconds + idle);
    both.ranks.push_back(alone.ranks.front());
    if (stages.size() == 1 || !fits(needed_bytes(alone, candidate.mesh))) break;
  }
  return both;
}

void TrialBook::judge(Verdict& verdict, bool is_whole) {
  const Candidate& candidate = verdict.candidate;
  try {
    std::vector<Recording> recordings;
    for (const int rank : is_whole ? ranks_to_play(candidate.mesh) : std::vector<int>())
      recordings.push_back(play(candidate, rank));
    verdict.forecast = is_whole ? replay(machine_, recordings) : quick_forecast(candidate);
  } catch (const Error& error) {
    verdict.forecast = {};
    verdict.why_it_lost = error.what();
  }
  verdict.is_confirmed = is_whole || verdict.is_refused();
  verdict.needed_bytes = needed_bytes(verdict.forecast, candidate.mesh);
  verdict.fits = !verdict.is_refused() && fits(verdict.needed_bytes);
  verdict.score = verdict.forecast.seconds * (1 + 1e-3 * settings_in_use(candidate));
  MESHGRAD_VLOG(1, is_whole ? "forecast of " : "quick forecast of ", candidate, ": ", verdict.forecast.seconds, " s, ",
                verdict.needed_bytes, " bytes. ", verdict.why_it_lost);
}

const Verdict& TrialBook::look_at(const Candidate& candidate) {
  const auto [entry, is_new] = verdicts_.try_emplace(text(candidate));
  if (is_new) {
    entry->second.candidate = candidate;
    judge(entry->second, /*is_whole=*/ranks_to_play(candidate.mesh).size() <= 2);
  }
  return entry->second;
}

void TrialBook::confirm(const Verdict& verdict) {
  if (!verdict.is_confirmed) judge(verdicts_.at(text(verdict.candidate)), /*is_whole=*/true);
}

const Verdict* TrialBook::find(const Candidate& candidate) const {
  const auto found = verdicts_.find(text(candidate));
  return found == verdicts_.end() ? nullptr : &found->second;
}

std::vector<const Verdict*> TrialBook::ranking() const {
  std::vector<const Verdict*> all;
  all.reserve(verdicts_.size());
  for (const auto& [name, verdict] : verdicts_) all.push_back(&verdict);
  std::ranges::stable_sort(all, [](const Verdict* a, const Verdict* b) { return a->is_better_than(*b); });
  return all;
}

}  // namespace meshgrad::internal
