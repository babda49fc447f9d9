#pragma once

namespace meshgrad {

// While it lives, this process plays one rank of a job of any size, alone and with no tensor data. Shapes, layouts and
// their errors, `comm_stats` and `memory_stats` are those of the real rank, but no kernel runs, nothing is sent, and
// every value reads as zero. It needs no GPU to plan for one. Make the meshes and tensors inside it; using such a
// tensor after it has ended is an error.
class DryRun {
 public:
  explicit DryRun(int world_size, int rank = 0);
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();
};

bool is_dry_run();

}  // namespace meshgrad
