#include "gpt/planner.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <malloc.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "cli/output.h"
#include "gpt/trainer.h"

namespace gpt {
namespace {

namespace planning = mg::planning;
using mg::pipeline::ScheduleKind;

// Only rank 0's is used, so the file need not be on every host.
planning::Machine machine_for(const Options& options) {
  if (!options.planning.machine.empty())
    return mg::world_rank() == 0 ? planning::read_machine(options.planning.machine) : planning::Machine();
  if (options.dry_run && options.device == mg::Device::kCuda && options.planning.given.contains("device"))
    return planning::read_machine("h100");
  return planning::measure_machine({.device = options.device, .dtypes = {options.dtype}, .rounds = 3});
}

planning::SearchOptions search_options(const Options& o) {
  const auto at_most = [](std::int64_t size) { return static_cast<int>(std::clamp<std::int64_t>(size, 1, INT_MAX)); };
  const auto given = [&](const char* flag) { return o.planning.given.contains(flag); };
  constexpr std::int64_t kFewestPositions = 16;
  // The axes that send the most come last, where ranks share a host.
  planning::SearchOptions search{
      .ranks = o.planning.ranks,
      .memory_limit = o.planning.memory_limit,
      .axes = {{"pp", o.model.layers},
               {"dp", INT_MAX},
               {"ep", at_most(o.model.layers_with_experts() > 0 ? o.model.experts->count : 1)},
               {"cp", at_most(o.batches.context / kFewestPositions)},
               {"tp", at_most(o.model.heads)}},
      .batch = o.batches.batch,
      .layers = o.model.layers,
      .zero = {0, 1, 3},
      .sequence_parallel = {false, true},
      .recompute = {false, true},
      .schedules = {ScheduleKind::k1F1B, ScheduleKind::kZbV, ScheduleKind::kZbH1, ScheduleKind::kGPipe},
      .chunks = {1, 2, 3, 4},
      .microbatches = {}};
  if (given("zero")) search.zero = {o.zero};
  if (given("sequence_parallel")) search.sequence_parallel = {o.sequence_parallel};
  if (given("recompute")) search.recompute = {o.recompute};
  if (given("pipeline")) search.schedules = {o.pipeline.schedule};
  if (given("chunks")) search.chunks = {o.pipeline.chunks};
  // A router loss is taken over each micro-batch, so their number is part of the result.
  if (given("microbatches") || o.router_loss > 0) search.microbatches = {o.pipeline.microbatches};
  return search;
}

Options with_layout(Options options, const planning::Candidate& candidate) {
  options.mesh = candidate.mesh;
  std::erase_if(options.mesh, [](const mg::MeshAxis& axis) { return axis.size == 1; });
  if (std::ranges::count(options.mesh, "dp", &mg::MeshAxis::name) == 0)
    options.mesh.insert(options.mesh.begin(), {"dp", 1});
  options.zero = candidate.zero;
  options.sequence_parallel = candidate.sequence_parallel;
  options.recompute = candidate.recompute;
  options.pipeline = candidate.pipeline;
  return options;
}

planning::Step dry_step(const Options& options) {
  struct Run {
    explicit Run(const Options& given) : options(given), device(given.device), trainer(options) {}

    Options options;
    mg::DefaultDevice device;
    Trainer trainer;
    std::int64_t steps = 0;
  };
  return [run = std::make_shared<Run>(options)] {
    run->trainer.step(run->steps++, [&] { return blank_batch(run->options); });
  };
}

// Each of a search's steps makes a batch of token ids. Fresh pages for those would take half of its time.
void keep_freed_pages() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

void use_device_of(const planning::Machine& machine, Options& options) {
  if (options.dry_run && !options.planning.given.contains("device")) options.device = machine.device;
  if (options.device == machine.device) return;
  std::ostringstream text;
  text << "--machine describes the device " << machine.device << ", but this run is on " << options.device
       << ", so its times will be other than predicted";
  cli::warn(text.str());
}

void warn_of_unmeasured_dtype(const planning::Machine& machine, mg::DType dtype) {
  const auto products = machine.kernels.find("matmul");
  if (!machine.is_measured || products == machine.kernels.end() || products->second.contains(dtype)) return;
  std::ostringstream text;
  text << "--machine has no rates for " << dtype << " in kernels.matmul, so those of "
       << (products->second.contains(mg::DType::kFloat32) ? "float32" : "kernels.other")
       << " are used; add it to bench_machine --dtypes";
  cli::warn(text.str());
}

// What was given is kept, but the fastest mesh may have no use for it.
void warn_of_unused_flags(const Options& o) {
  const auto check = [&](const char* flag, bool is_on, const std::vector<std::string_view>& axes) {
    const auto serves = [&](const mg::MeshAxis& axis) {
      return axis.size > 1 && std::ranges::count(axes, axis.name) > 0;
    };
    if (!is_on || !o.planning.given.contains(flag) || std::ranges::any_of(o.mesh, serves)) return;
    cli::warn(absl::StrCat("--", flag, " has no effect, because --mesh=auto chose a mesh with no ",
                           absl::StrJoin(axes, " or "), "; to use it, give a --mesh that has one"));
  };
  check("pipeline", true, {"pp"});
  check("chunks", o.pipeline.chunks > 1, {"pp"});
  check("sequence_parallel", o.sequence_parallel, {"tp"});
  check("zero", o.zero > 0, {"dp", "cp", "ep"});
}

std::string pipeline_name(const Options& options) {
  if (options.planning.given.contains("pipeline")) return options.planning.pipeline;
  switch (options.pipeline.schedule) {
    case ScheduleKind::kGPipe:
      return "gpipe";
    case ScheduleKind::kZbH1:
      return "zb_h1";
    case ScheduleKind::kZbV:
      return "zb_v";
    case ScheduleKind::k1F1B:
      break;
  }
  return "1f1b";
}

}  // namespace

std::optional<planning::Forecast> plan_layout(Options& options) {
  const PlanningFlags flags = options.planning;
  if (!flags.is_auto && flags.memory_limit == 0 && (!options.dry_run || flags.machine.empty())) return std::nullopt;
  const planning::Machine machine = machine_for(options);
  if (mg::world_rank() == 0) use_device_of(machine, options);
  warn_of_unmeasured_dtype(machine, options.dtype);
  cli::print(absl::StrCat("Planning for ", flags.ranks, flags.ranks == 1 ? " rank of " : " ranks of ",
                          describe(machine, flags.ranks), "\n"));
  if (flags.is_auto) {
    if (options.dry_run) keep_freed_pages();
    const auto build = [&](const planning::Candidate& candidate) { return dry_step(with_layout(options, candidate)); };
    options = with_layout(options, choose(machine, search_options(options), build, &std::cout));
    cli::print("Chose " + layout_flags(options) + "\n\n");
    warn_of_unused_flags(options);
  }
  if (mg::world_rank() != 0 || (flags.is_auto && !options.dry_run)) return std::nullopt;

  planning::Forecast forecast = planning::forecast(machine, options.mesh, [&] { return dry_step(options); });
  const std::int64_t needed = needed_bytes(forecast, options.mesh);
  const std::string needs = absl::StrCat("this plan needs ", needed, " bytes on a rank, for a peak of ",
                                         forecast.peak_bytes(), " and some room");
  if (flags.memory_limit > 0 && needed > flags.memory_limit) {
    throw mg::Error(absl::StrCat(needs, ", which is ", needed - flags.memory_limit,
                                 " over --memory_limit: raise it, or let --mesh=auto find a plan that fits"));
  }
  if (flags.memory_limit == 0 && machine.memory_bytes > 0 && needed > machine.memory_bytes)
    cli::warn(absl::StrCat(needs, ", and the machine has ", machine.memory_bytes));
  return forecast;
}

std::string layout_flags(const Options& o) {
  std::vector<std::string> axes;
  for (const mg::MeshAxis& axis : o.mesh) {
    if (axis.size > 1 || o.mesh.size() == 1) axes.push_back(absl::StrCat(axis.name, ":", axis.size));
  }
  return absl::StrCat("--mesh=", absl::StrJoin(axes, ","), " --zero=", o.zero,
                      " --microbatches=", o.pipeline.microbatches, " --pipeline=", pipeline_name(o),
                      " --chunks=", o.pipeline.chunks, o.sequence_parallel ? " --sequence_parallel" : "",
                      o.recompute ? " --recompute" : "");
}

void MemoryWatch::check(const StepMetrics& metrics) {
  if (limit_ == 0 || metrics.peak_bytes <= limit_) return;
  std::cerr << absl::StrCat("warning: rank ", mg::world_rank(), " held ", metrics.peak_bytes, " bytes in step ",
                            metrics.step, ", which is over --memory_limit; give a lower limit to leave more room\n");
  limit_ = 0;
}

}  // namespace gpt
