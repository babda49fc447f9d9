// The one machinery under SGD, AdamW and LAMB, sharded or not.
#pragma once

#include "meshgrad/kernels/internal/optimizer.h"
#include "meshgrad/train/optim/internal/flat_group.h"
#include "meshgrad/train/optim/internal/job_sums.h"
#include "meshgrad/train/optim/optimizer.h"

namespace meshgrad::internal {

struct UpdateRule {
  enum class Kind : std::uint8_t { kSgd, kAdamW, kLamb };

  Kind kind;
  const char* name;
  double lr;
  double weight_decay;
  double beta1;
  double beta2;
  double eps;
};

class OptimizerState {
 public:
  struct Entry {
    NamedTensor parameter;
    SpecRef spec;
    double lr;
    double weight_decay;
    Ref<FlatGroup> group;  // null if the parameter keeps its own memory
    int member = 0;
    int shard_axis = -1;
    Interval owned{};  // the elements of the local shard that this rank updates
    // Each is undefined if it is not needed.
    DenseTensor master;
    DenseTensor first;
    DenseTensor second;
    DenseTensor steps;
    std::uint64_t version = 0;  // of the parameter, as the master last saw it
  };

  OptimizerState(const std::vector<optim::ParameterGroup>& groups, const UpdateRule& rule,
                 const optim::StepOptions& options);

  void step();
  bool scales_loss() const { return options_.loss_scale.has_value(); }
  const DistTensor& good_steps() const { return good_steps_; }

  std::vector<Entry> entries;
  std::vector<Ref<FlatGroup>> flat_groups;
  double lr_factor = 1;
  DistTensor grad_norm;
  DistTensor loss_scale;

 private:
  void flatten();
  void allocate_state(Entry& entry) const;
  std::vector<kernels::UpdateSlot> gather_slots();
  DistTensor take_norm(std::span<const kernels::UpdateSlot> slots);
  void adjust_loss_scale(const DistTensor& finite);

  UpdateRule rule_;
  optim::StepOptions options_;
  std::optional<JobSums> sums_;
  DistTensor good_steps_;
  DenseTensor idle_steps_;  // a counter for each parameter, for steps in which it has no gradient
};

}  // namespace meshgrad::internal
