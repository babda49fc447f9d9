#include "meshgrad/train/planning/search.h"

#include <bit>
#include <ostream>

#include "meshgrad/runtime/dry_run.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/train/checkpoint/internal/agreement.h"
#include "meshgrad/train/planning/internal/plan_search.h"
#include "meshgrad/train/planning/internal/rates.h"
#include "meshgrad/train/planning/internal/recording.h"
#include "meshgrad/train/planning/internal/wording.h"

namespace meshgrad::planning {
namespace {

// Memory falls at best in proportion to the ranks, which gives the first count to try.
std::optional<int> ranks_that_fit(const Machine& machine, SearchOptions options, const BuildStep& build,
                                  const SearchResult& result) {
  constexpr std::uint64_t kMostRanks = 1 << 14;
  constexpr int kTries = 3;
  const auto ratio = static_cast<std::uint64_t>(result.smallest->needed_bytes / result.memory_limit) + 1;
  std::uint64_t ranks = options.ranks * std::bit_ceil(std::min(ratio, 2 * kMostRanks));
  for (int i = 0; i < kTries && ranks <= kMostRanks; ++i, ranks *= 2) {
    options.ranks = static_cast<int>(ranks);
    if (internal::any_plan_fits(machine, options, build)) return options.ranks;
  }
  return std::nullopt;
}

Candidate candidate_of_first_rank(const Candidate& own) {
  const std::vector<int> settings{own.zero,
                                  own.sequence_parallel,
                                  own.recompute,
                                  static_cast<int>(own.pipeline.schedule),
                                  own.pipeline.chunks,
                                  own.pipeline.microbatches};
  const std::vector<int> first = internal::gather_records(world_rank() == 0 ? settings : std::vector<int>());
  std::string mesh;
  for (const MeshAxis& axis : own.mesh) mesh += internal::text(mesh.empty() ? "" : ",", axis.name, ':', axis.size);
  return {.mesh = parse_mesh_axes(internal::gather_bytes(mesh)[0]),
          .zero = first[0],
          .sequence_parallel = first[1] != 0,
          .recompute = first[2] != 0,
          .pipeline = {
              .schedule = static_cast<pipeline::ScheduleKind>(first[3]), .chunks = first[4], .microbatches = first[5]}};
}

}  // namespace

std::int64_t needed_bytes(const Forecast& forecast, const std::vector<MeshAxis>& mesh) {
  const std::int64_t peak = forecast.peak_bytes();
  return peak + peak / (internal::size_along(mesh, "ep") > 1 ? 4 : 50);
}

const Candidate& SearchResult::choice() const {
  if (!best.empty()) return best.front().candidate;
  if (!smallest) internal::fail("SearchResult::choice: it is not the result of a search");
  const std::int64_t needed = smallest->needed_bytes;
  internal::fail("no plan fits in ", memory_limit, " bytes on each rank. The smallest, ", smallest->candidate,
                 ", needs ", needed - memory_limit, " bytes (", internal::bytes_in_words(needed - memory_limit),
                 ") more. It would fit in a memory limit of ", needed,
                 enough_ranks ? internal::text(", and another plan would fit on ", *enough_ranks, " ranks") : "",
                 ". A shorter context or fewer fixed settings may also do");
}

SearchResult search(const Machine& machine, const SearchOptions& options, const BuildStep& build) {
  internal::check_machine(machine);
  SearchResult result = internal::search_plans(machine, options, build);
  if (result.best.empty()) result.enough_ranks = ranks_that_fit(machine, options, build, result);
  return result;
}

Candidate choose(const Machine& machine, const SearchOptions& options, const BuildStep& build, std::ostream* report) {
  if (is_dry_run()) internal::fail("choose: it makes dry runs of its own, so it cannot be called inside a DryRun");
  Candidate chosen;
  const std::optional<std::string> failure = internal::first_failure([&] {
    if (world_rank() != 0) return;
    const SearchResult result = search(machine, options, build);
    if (report != nullptr) *report << result << std::flush;
    chosen = result.choice();
  });
  if (failure) internal::fail(*failure);
  return candidate_of_first_rank(chosen);
}

}  // namespace meshgrad::planning
