// A description of a machine, from which a dry run predicts a step's time. docs/planning.md describes its file.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "meshgrad/runtime/device.h"
#include "meshgrad/runtime/dtype.h"

namespace meshgrad::planning {

// How much of each kind of work a kernel does in a second. A call takes the sum of the three times, so a small or thin
// product, which has more bytes for each operation, is slower. A rate of 0 means that the work costs nothing.
struct KernelRate {
  double flops = 0;
  double bytes = 0;   // read and written
  double values = 0;  // a product's results, or attention's scores

  bool operator==(const KernelRate&) const = default;
};

// What one rank gets while all the ranks of its host are sending.
struct Link {
  double latency = 0;  // in seconds, between two ranks
  // The bytes that it sends in a second, as CommStats::wire_bytes counts them, in each kind of call.
  double all_reduce = 0;
  double all_gather = 0;
  double reduce_scatter = 0;
  double all_to_all = 0;
  double exchange = 0;
  // A link whose rate is limited may let this many bytes through at once after a pause.
  double burst_bytes = 0;
  // From 0 to 1: the share of a transfer's time in which the rank can compute.
  double overlap = 0;
  // What a transfer of any size takes from the compute that runs beside it.
  double background_seconds = 0;

  bool operator==(const Link&) const = default;
};

struct Machine {
  std::string name;
  bool is_measured = false;
  Device device = Device::kCpu;
  int ranks_per_host = 1;         // ranks fill one host before the next
  std::int64_t memory_bytes = 0;  // that one rank's tensors may take; 0 if it is not known
  double call_seconds = 0;        // the host's time for each call of a kernel
  // By kernel. One that is not listed has the rates of "other", and a dtype that is not listed those of float32.
  std::map<std::string, std::map<DType, KernelRate>, std::less<>> kernels = {};
  // Without the first, ranks are taken to communicate as fast as one copies memory. Without the second, a job of any
  // size is taken to be on one host.
  std::optional<Link> within_host = {};
  std::optional<Link> between_hosts = {};

  bool operator==(const Machine&) const = default;
};

struct MeasureOptions {
  Device device = default_device();
  std::vector<DType> dtypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};  // float32 is always measured
  int rounds = 15;  // of timings. A kernel gets its fastest, since a busy neighbour only ever slows it
};

// Times the library's own kernels and collectives on this job's ranks, all at once. It takes some seconds, and leaves
// the random state as it was. Collective over the job, and every rank gets the same result.
Machine measure_machine(const MeasureOptions& options = {});

// The file that save_machine wrote, or for the name "h100" hosts of 8 H100 SXM GPUs, from published figures.
Machine read_machine(const std::string& path_or_name);
// Writes JSON, as write_file does. Collective over the job.
void save_machine(const std::string& path, const Machine& machine);

// For people: the machine's name, whether it was measured, and what has to be assumed for a job of this many ranks.
std::string describe(const Machine& machine, int ranks);

}  // namespace meshgrad::planning
