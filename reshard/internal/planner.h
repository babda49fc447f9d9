#pragma once

#include "meshgrad/dist_tensor/internal/specs.h"

namespace meshgrad::internal {

enum class Move : std::uint8_t {
  // Without communication.
  kSlice,        // Replicate to Shard
  kPad,          // Shard to Partial: the shard amid the reduction's identity
  kKeepOnFirst,  // Replicate to Partial: zeros on all ranks but the first
  // With it.
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kAllToAll,
  kExchange,  // each rank receives just the boxes that it lacks, point to point
};

struct ReshardStep {
  Move move;
  AxisSet axes;  // one axis, except for an all-reduce and an exchange
  SpecRef from;
  SpecRef to;
};

// With no steps, every rank already holds what `to` asks of it.
struct ReshardPlan {
  SpecRef from;
  SpecRef to;
  std::vector<ReshardStep> steps;
};

// The steps between two layouts of one tensor, on any meshes. Every rank gets the same answer, and nothing is sent.
ReshardPlan plan_reshard(const Spec& from, const Spec& to);

// Prints the steps, as in "reduce_scatter(dp), all_gather(tp)".
std::ostream& operator<<(std::ostream& out, const ReshardPlan& plan);

}  // namespace meshgrad::internal
