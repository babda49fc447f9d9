#pragma once

#include <string_view>

#include "meshgrad/reshard/internal/planner.h"
#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad::internal {

// Why a tensor is being resharded, for the log: {"input of", "matmul"}.
struct Cause {
  std::string_view role;
  std::string_view op;
};

// This rank's shard in the plan's new layout, which may share memory with the old. Collective over both meshes. Pass
// the shard by move when it is not needed afterwards, so that its memory can be reused.
DenseTensor execute(const ReshardPlan& plan, DenseTensor shard, Cause cause);

// Plans, through a bounded cache, and executes.
DenseTensor reshard_shard(const Spec& from, const Spec& to, DenseTensor shard, Cause cause);

}  // namespace meshgrad::internal
