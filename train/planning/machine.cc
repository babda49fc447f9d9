#include "meshgrad/train/planning/machine.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/train/checkpoint/internal/bounded_json.h"
#include "meshgrad/train/checkpoint/internal/files.h"
#include "meshgrad/train/checkpoint/mapped_file.h"
#include "meshgrad/train/checkpoint/write_file.h"
#include "meshgrad/train/planning/internal/rates.h"

namespace meshgrad::planning {
namespace {

using internal::fail;
using internal::Json;
using internal::kCallKinds;

constexpr int kFormat = 1;
constexpr internal::JsonLimits kLimits{.bytes = 1 << 20, .values = 10000, .depth = 4};

Link uniform_link(double latency, double bandwidth) {
  Link link{.latency = latency, .overlap = 0.9};
  for (const internal::CallKind& kind : kCallKinds) link.*kind.bandwidth = bandwidth;
  return link;
}

// The peaks are NVIDIA's for the H100 SXM, and for a DGX H100 with NVLink and a 400 Gbit/s adapter for each GPU. The
// shares of them that are reached, the latencies and the cost of a call are assumptions.
Machine h100() {
  constexpr double kMemory = 0.85 * 3.35e12;
  Machine machine{.name = "h100",
                  .device = Device::kCuda,
                  .ranks_per_host = 8,
                  .memory_bytes = 76'000'000'000,
                  .call_seconds = 5e-6,
                  .within_host = uniform_link(5e-6, 0.8 * 450e9),
                  .between_hosts = uniform_link(10e-6, 0.8 * 50e9)};
  machine.kernels[internal::kOtherKernels][DType::kFloat32] = {.bytes = kMemory};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    const double peak = dtype == DType::kFloat32 ? 67e12 : 989e12;
    machine.kernels["matmul"][dtype] = {.flops = 0.75 * peak, .bytes = kMemory};
    machine.kernels["attention"][dtype] = {.flops = 0.5 * peak, .bytes = kMemory};
  }
  return machine;
}

template <class Read>
auto within(const std::string& key, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    fail("in ", key.substr(0, 128), ", ", error.what());
  }
}

// A misspelt key would otherwise leave its figure at the default.
void refuse_other_keys(const Json& object, std::initializer_list<std::string_view> known) {
  for (const auto& item : object.items()) {
    if (std::ranges::count(known, item.key()) == 0)
      fail("it has the unknown key \"", item.key().substr(0, 64), "\"; the keys are ", absl::StrJoin(known, ", "));
  }
}

double number_in(const Json& object, const char* field, std::optional<double> otherwise = std::nullopt) {
  const auto found = object.find(field);
  if (found == object.end() && otherwise) return *otherwise;
  if (found == object.end()) fail("it has no number called ", field);
  if (!found->is_number()) fail("its ", field, " must be a number, with no quotes and no unit");
  return found->get<double>();
}

// Sizes are also written as 8e10.
std::int64_t bytes_in(const Json& object, const char* field) {
  const auto found = object.find(field);
  if (found == object.end() || !found->is_number_float()) return internal::count_in(object, field);
  const double bytes = found->get<double>();
  if (bytes < 0 || bytes > 1e18 || bytes != std::floor(bytes))
    fail("its ", field, " must be a whole number up to 1e18");
  return static_cast<std::int64_t>(bytes);
}

// In a KernelRate, 0 stands for work that takes no time, which is the opposite of what a file's 0 says.
double rate_in(const Json& rate, const char* field) {
  const double value = number_in(rate, field, 0);
  if (value == 0 && rate.contains(field)) fail("its rate of ", field, " is 0; leave it out if they take no time");
  return value;
}

Json json_of(const Link& link) {
  Json json{{"latency", link.latency},
            {"burst_bytes", link.burst_bytes},
            {"overlap", link.overlap},
            {"background_seconds", link.background_seconds}};
  for (const internal::CallKind& kind : kCallKinds) json[kind.name] = link.*kind.bandwidth;
  return json;
}

Link link_of(const Json& json) {
  refuse_other_keys(json, {"latency", "burst_bytes", "overlap", "background_seconds", "all_reduce", "all_gather",
                           "reduce_scatter", "all_to_all", "exchange"});
  Link link{.latency = number_in(json, "latency"),
            .burst_bytes = number_in(json, "burst_bytes", 0),
            .overlap = number_in(json, "overlap"),
            .background_seconds = number_in(json, "background_seconds", 0)};
  for (const internal::CallKind& kind : kCallKinds) link.*kind.bandwidth = number_in(json, kind.name);
  return link;
}

std::optional<Link> link_in(const Json& machine, const char* field) {
  if (!machine.contains(field)) return std::nullopt;
  const Json& json = internal::object_in(machine, field);
  return within(field, [&] { return link_of(json); });
}

KernelRate rate_of(const Json& json) {
  refuse_other_keys(json, {"flops", "bytes", "values"});
  return {rate_in(json, "flops"), rate_in(json, "bytes"), rate_in(json, "values")};
}

std::map<DType, KernelRate> rates_in(const Json& kernels, const std::string& kernel) {
  const Json& by_dtype = internal::object_in(kernels, kernel.c_str());
  std::map<DType, KernelRate> rates;
  for (const auto& item : by_dtype.items()) {
    const std::string name = "kernels." + kernel;
    const DType dtype = within(name, [&] { return parse_dtype(item.key()); });
    const Json& rate = within(name, [&] { return std::cref(internal::object_in(by_dtype, item.key().c_str())); });
    rates[dtype] = within(name + '.' + item.key(), [&] { return rate_of(rate); });
  }
  return rates;
}

Machine machine_in(const Json& json) {
  if (number_in(json, "format") != kFormat) fail("its format is not ", kFormat, ", which is the one that is known");
  refuse_other_keys(json, {"format", "name", "measured", "device", "ranks_per_host", "memory_bytes", "call_seconds",
                           "kernels", "within_host", "between_hosts"});
  const std::string& device = internal::text_in(json, "device");
  if (device != "cpu" && device != "cuda") fail("its device must be cpu or cuda");
  const auto measured = json.find("measured");
  if (measured == json.end() || !measured->is_boolean()) fail("it must have measured, as true or false");
  Machine machine{
      .name = internal::text_in(json, "name"),
      .is_measured = measured->get<bool>(),
      .device = device == "cpu" ? Device::kCpu : Device::kCuda,
      .ranks_per_host = static_cast<int>(std::min<std::int64_t>(internal::count_in(json, "ranks_per_host"), INT32_MAX)),
      .memory_bytes = bytes_in(json, "memory_bytes"),
      .call_seconds = number_in(json, "call_seconds"),
      .within_host = link_in(json, "within_host"),
      .between_hosts = link_in(json, "between_hosts")};
  const Json& kernels = internal::object_in(json, "kernels");
  for (const auto& item : kernels.items()) machine.kernels[item.key()] = rates_in(kernels, item.key());
  internal::check_machine(machine);
  return machine;
}

}  // namespace

Machine read_machine(const std::string& path_or_name) {
  if (path_or_name == "h100") return h100();
  try {
    const DenseTensor file = map_file(path_or_name);
    return machine_in(internal::parse_object(internal::bytes_of(file), kLimits, "it"));
  } catch (const Error& error) {
    fail("cannot read the machine ", path_or_name, ": ", error.what(),
         ". A machine is the file of bench_machine --out, or h100");
  }
}

void save_machine(const std::string& path, const Machine& machine) {
  internal::check_machine(machine);
  Json json{{"format", kFormat},
            {"name", machine.name},
            {"measured", machine.is_measured},
            {"device", internal::text(machine.device)},
            {"ranks_per_host", machine.ranks_per_host},
            {"memory_bytes", machine.memory_bytes},
            {"call_seconds", machine.call_seconds}};
  for (const auto& [kernel, rates] : machine.kernels) {
    for (const auto& [dtype, rate] : rates) {
      Json& entry = json["kernels"][kernel][std::string(to_string(dtype))] = Json::object();
      if (rate.flops > 0) entry["flops"] = rate.flops;
      if (rate.bytes > 0) entry["bytes"] = rate.bytes;
      if (rate.values > 0) entry["values"] = rate.values;
    }
  }
  if (machine.within_host) json["within_host"] = json_of(*machine.within_host);
  if (machine.between_hosts) json["between_hosts"] = json_of(*machine.between_hosts);
  write_file(path, json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

std::string describe(const Machine& machine, int ranks) {
  std::string words = machine.name + (machine.is_measured ? " (measured" : " (unmeasured");
  if (machine.between_hosts && ranks > machine.ranks_per_host)
    words += internal::text("; ", internal::host_of(machine, ranks - 1) + 1, " hosts of ", machine.ranks_per_host);
  if (!machine.between_hosts && ranks > machine.ranks_per_host)
    words += internal::text(" for a host of ", machine.ranks_per_host, "; all ranks are assumed to share one");
  if (!machine.within_host && ranks > 1 && internal::host_of(machine, 1) == 0)
    words += "; links are assumed to be as fast as memory";
  return words + ')';
}

}  // namespace meshgrad::planning
