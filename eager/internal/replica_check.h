// MESHGRAD_CHECK=1: data that a program gives as the same on several ranks must be. With the mode on these are
// collective over the mesh, and throw on the ranks that were compared; otherwise they do nothing.
#pragma once

#include "meshgrad/dist_tensor/spec.h"
#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad::internal {

// For from_dense: all of the mesh's ranks hold the same `whole`.
void check_same_whole(const DenseTensor& whole, const Mesh& mesh);

// For from_local: `shard` is the same along each axis on which `spec` is replicated.
void check_same_replicas(const DenseTensor& shard, const Spec& spec);

}  // namespace meshgrad::internal
