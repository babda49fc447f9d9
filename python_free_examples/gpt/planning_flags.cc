#include "gpt/planning_flags.h"

#include <absl/flags/reflection.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "cli/flags.h"
#include "cli/output.h"

ABSL_FLAG(std::optional<std::int64_t>, ranks, std::nullopt, "The size of the job that a dry run plans for");
ABSL_FLAG(std::string, memory_limit, "",
          "The most peak_bytes on any rank, as in 2e9 [for --mesh=auto, the machine's memory]");
ABSL_FLAG(std::string, machine, "",
          "For --mesh=auto and dry runs: the file of bench_machine --out, or h100 [for auto, this job is measured]");

namespace gpt {
namespace {

std::int64_t read_memory_limit() {
  const std::string text = absl::GetFlag(FLAGS_memory_limit);
  double limit = 0;
  if (!text.empty() && !(absl::SimpleAtod(text, &limit) && limit >= 1 && limit <= 1e18)) {
    throw mg::Error(absl::StrCat("--memory_limit must be a number of bytes from 1 to 1e18, with no unit, such as 2e9 ",
                                 "for 2 GB, but it is \"", text, "\""));
  }
  return static_cast<std::int64_t>(limit);
}

}  // namespace

std::set<std::string>& given_flags() {
  static auto* const names = new std::set<std::string>;
  return *names;
}

void read_mesh_flags(const absl::Flag<std::string>& mesh, Options& o) {
  const std::optional<std::int64_t> ranks = absl::GetFlag(FLAGS_ranks);
  PlanningFlags& planning = o.planning;
  planning = {.is_auto = absl::GetFlag(mesh) == "auto",
              .ranks = static_cast<int>(cli::count("ranks", ranks.value_or(mg::world_size()), 1, 1 << 20)),
              .memory_limit = read_memory_limit(),
              .machine = absl::GetFlag(FLAGS_machine),
              .pipeline = absl::FindCommandLineFlag("pipeline")->CurrentValue(),
              .given = given_flags()};
  if (!o.dry_run && planning.ranks != mg::world_size()) {
    throw mg::Error(absl::StrCat("--ranks is ", planning.ranks, ", but the job has ", mg::world_size(),
                                 ": add --dry_run, or change the count given to mpirun -np"));
  }
  if (!o.dry_run && !planning.is_auto && planning.memory_limit == 0 && !planning.machine.empty())
    cli::warn("--machine has no effect without --mesh=auto or --dry_run");

  o.mesh = {{"dp", planning.ranks}};
  if (planning.is_auto || absl::GetFlag(mesh).empty()) return;
  o.mesh = cli::mesh_axes(mesh, {"dp", "tp", "pp", "cp", "ep"});
  double in_mesh = 1;
  for (const mg::MeshAxis& axis : o.mesh) in_mesh *= axis.size;
  if (ranks && in_mesh != planning.ranks)
    throw mg::Error(
        absl::StrCat("--ranks is ", planning.ranks, ", but --mesh has ", in_mesh, "; leave out one of them"));
  planning.ranks = static_cast<int>(std::min<double>(in_mesh, INT32_MAX));
}

}  // namespace gpt
