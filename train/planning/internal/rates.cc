#include "meshgrad/train/planning/internal/rates.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "meshgrad/kernels/internal/kernel_work.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {
namespace {

using planning::KernelRate;
using planning::Link;
using planning::Machine;

void check_figure(const std::string& name, double value, double least = 0, double most = 1e30) {
  if (!(value >= least && value <= most))
    fail("the machine's ", name, " must be from ", least, " to ", most, ", but it is ", value);
}

void check_link(const std::string& name, const std::optional<Link>& link) {
  if (!link) return;
  for (const CallKind& kind : kCallKinds) check_figure(name + '.' + kind.name, *link.*kind.bandwidth, 1);
  check_figure(name + ".latency", link->latency);
  check_figure(name + ".burst_bytes", link->burst_bytes);
  check_figure(name + ".overlap", link->overlap, 0, 1);
  check_figure(name + ".background_seconds", link->background_seconds);
}

// A misspelt kernel would otherwise have the rates of "other".
void check_kernel_name(const std::string& name) {
  const std::vector<std::string_view> known = kernels::names_of_work();
  if (name == kOtherKernels || std::ranges::count(known, name) > 0) return;
  fail("the machine has rates for \"", name.substr(0, 64),
       "\", but only these kernels have rates: ", absl::StrJoin(known, ", "), " and ", kOtherKernels);
}

double time_for(double work, double rate) { return rate > 0 ? work / rate : 0; }

}  // namespace

void check_machine(const Machine& machine) {
  check_figure("ranks_per_host", machine.ranks_per_host, 1);
  check_figure("memory_bytes", static_cast<double>(machine.memory_bytes));
  check_figure("call_seconds", machine.call_seconds);
  const auto other = machine.kernels.find(kOtherKernels);
  if (other == machine.kernels.end() || !other->second.contains(DType::kFloat32))
    fail("the machine needs the rates of the kernels \"other\" in float32, which serve for all that it does not list");
  check_figure("kernels.other.float32.bytes", other->second.at(DType::kFloat32).bytes, 1);
  for (const auto& [kernel, rates] : machine.kernels) {
    check_kernel_name(kernel);
    for (const auto& [dtype, rate] : rates) {
      const std::string name = text("kernels.", kernel, '.', dtype);
      check_figure(name + ".flops", rate.flops);
      check_figure(name + ".bytes", rate.bytes);
      check_figure(name + ".values", rate.values);
    }
  }
  check_link("within_host", machine.within_host);
  check_link("between_hosts", machine.between_hosts);
}

const KernelRate& rate_of(const Machine& machine, std::string_view kernel, DType dtype) {
  if (const auto rates = machine.kernels.find(kernel); rates != machine.kernels.end()) {
    for (const DType listed : {dtype, DType::kFloat32}) {
      if (const auto rate = rates->second.find(listed); rate != rates->second.end()) return rate->second;
    }
  }
  return rate_of(machine, kOtherKernels, dtype);
}

double seconds_of(const Machine& machine, const KernelRate& rate, const KernelWork& work) {
  const double seconds =
      time_for(work.flops, rate.flops) + time_for(work.bytes, rate.bytes) + time_for(work.values, rate.values);
  // The host queues a GPU's next kernel while the last one runs.
  return machine.device == Device::kCpu ? seconds + machine.call_seconds : std::max(seconds, machine.call_seconds);
}

int host_of(const Machine& machine, int rank) { return machine.between_hosts ? rank / machine.ranks_per_host : 0; }

Link link_within_host(const Machine& machine) {
  if (machine.within_host) return *machine.within_host;
  // A byte is copied into shared memory and out of it, and each copy reads and writes it.
  const double bandwidth = rate_of(machine, "copy", DType::kFloat32).bytes / 4;
  Link link{.latency = machine.call_seconds};
  for (const CallKind& kind : kCallKinds) link.*kind.bandwidth = std::max(bandwidth, 1.0);
  return link;
}

int hops_among(int members) { return static_cast<int>(std::bit_width(static_cast<unsigned>(members - 1))); }

double bytes_sent(TransferKind kind, double bytes, int members) {
  return (kind == TransferKind::kAllReduce ? 2 : 1) * bytes * (members - 1) / members;
}

}  // namespace meshgrad::internal
