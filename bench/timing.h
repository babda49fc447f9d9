// The method of torch_peer.py, and its output.
#pragma once

#include <meshgrad/meshgrad.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>

namespace bench {

namespace mg = meshgrad;

using Step = std::function<void()>;

struct Workload {
  std::string name;
  std::function<Step()> build;
  int repeats = 0;
  int units = 1;  // that one step holds
};

struct Size {
  const char* label;
  std::int64_t side;  // of a square of float32
};
inline constexpr Size kSizes[] = {{"1k", 16}, {"1m", 512}, {"16m", 2048}};

// The median over the repeats, after two warm-ups, of the slowest rank's time.
inline double median_seconds(const Step& step, int repeats) {
  constexpr int kWarmUps = 2;
  std::vector<double> times(kWarmUps + repeats);
  for (double& time : times) {
    mg::barrier();
    const auto start = std::chrono::steady_clock::now();
    step();
    mg::synchronize(mg::default_device());
    time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  const mg::Shape shape{std::ssize(times)};
  const mg::Mesh world({{"world", mg::world_size()}});
  times = mg::to_vector<double>(mg::from_local(mg::from_vector(times, shape, mg::Mesh::local()), world,
                                               {mg::Partial(mg::ReduceOp::kMax)}, shape));
  std::sort(times.begin() + kWarmUps, times.end());
  return (times[kWarmUps + (repeats - 1) / 2] + times[kWarmUps + repeats / 2]) / 2;
}

// Times the workloads whose names start with one of the prefixes, or all if there are none. Rank 0 prints.
inline void run(const std::vector<Workload>& workloads, const std::vector<std::string>& prefixes) {
  bool any = false;
  for (const Workload& workload : workloads) {
    const auto matches = [&](const std::string& prefix) { return workload.name.starts_with(prefix); };
    if (!prefixes.empty() && std::ranges::none_of(prefixes, matches)) continue;
    any = true;
    const double seconds = median_seconds(workload.build(), workload.repeats) / workload.units;
    if (mg::world_rank() != 0) continue;
    std::printf("{\"name\": \"%s\", \"ranks\": %d, \"seconds\": %.6g}\n", workload.name.c_str(), mg::world_size(),
                seconds);
    std::fflush(stdout);
  }
  if (any) return;
  std::string names;
  for (const Workload& workload : workloads) names += "\n  " + workload.name;
  throw mg::Error("no workload starts with \"" + prefixes[0] + "\". On this many ranks there are:" + names);
}

}  // namespace bench
