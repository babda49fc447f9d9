#pragma once

#include "meshgrad/dist_tensor/spec.h"
#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad::internal {

class Node;

// Where a tensor's gradient goes: an output of a node on the tape. This layer only carries it.
struct Edge {
  Ref<Node> node;
  int slot = 0;
};

// What the handles of one tensor share.
struct TensorImpl final : RefCounted {
  TensorImpl(Ref<const Spec> spec, DenseTensor local) : spec(std::move(spec)), local(std::move(local)) {}

  Ref<const Spec> spec;
  DenseTensor local;
  Edge edge;  // a leaf gets its node on first use
  bool requires_grad = false;
  bool is_leaf = true;
};

}  // namespace meshgrad::internal
