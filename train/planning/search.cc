#include "meshgrad/train/planning/search.h"

#include <bit>
#include <ostream>

#include "meshgrad/runtime/dry_run.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/host.h"
#include "meshgrad/runtime/internal/warn.h"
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

// A machine's memory is one rank's share of a host, which is smaller if this job has more ranks on one.
Machine with_memory_of_this_job(Machine machine, const SearchOptions& options) {
  const int on_host = internal::host_position().ranks;
  const bool is_for_this_job = options.ranks == world_size();
  if (!is_for_this_job || machine.device != Device::kCpu || on_host <= machine.ranks_per_host) return machine;
  machine.memory_bytes = machine.memory_bytes / on_host * machine.ranks_per_host;
  machine.ranks_per_host = on_host;
  return machine;
}

// With no link between hosts, more ranks than were measured are timed as one host's, but each keeps a whole share.
void warn_of_shared_memory(const Machine& machine, const SearchOptions& options, const SearchResult& result) {
  if (result.best.empty() || options.memory_limit > 0 || machine.device != Device::kCpu || machine.between_hosts)
    return;
  const int ranks = internal::ranks_in(result.best.front().candidate.mesh);
  const std::int64_t share = machine.memory_bytes / ranks * std::min(ranks, machine.ranks_per_host);
  if (machine.memory_bytes == 0 || ranks <= machine.ranks_per_host || result.best.front().needed_bytes <= share) return;
  internal::warn_once("the fastest plan needs more memory than one such host has for ", ranks,
                      " ranks. Give a memory limit of ", share,
                      " for one host, or a machine that was measured on several");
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
  warn_of_shared_memory(machine, options, result);
  if (result.best.empty()) result.enough_ranks = ranks_that_fit(machine, options, build, result);
  return result;
}

Candidate choose(const Machine& machine, const SearchOptions& options, const BuildStep& build, std::ostream* report) {
  if (is_dry_run()) internal::fail("choose: it makes dry runs of its own, so it cannot be called inside a DryRun");
  Candidate chosen;
  const std::optional<std::string> failure = internal::first_failure([&] {
    if (world_rank() != 0) return;
    const SearchResult result = search(with_memory_of_this_job(machine, options), options, build);
    if (report != nullptr) *report << result << std::flush;
    chosen = result.choice();
  });
  if (failure) internal::fail(*failure);
  return candidate_of_first_rank(chosen);
}

}  // namespace meshgrad::planning
