#pragma once

#include "meshgrad/autograd/internal/node.h"

namespace meshgrad::internal {

struct BackwardPass {
  std::span<const DistTensor> outputs;
  std::span<const DistTensor> seeds;  // one for each output, of its shape, dtype, device and mesh
  // The tensors whose gradients are returned. With none, every leaf that is reached accumulates its own.
  std::span<const DistTensor> inputs;
  bool retain_graph = false;
  bool create_graph = false;
  // Returns gradients in whatever layout they arrive, for a caller that passes them on.
  bool any_layout = false;
};

// Runs the nodes on one thread in descending sequence, so that every rank communicates in the same order. An input that
// the outputs do not depend on gets an undefined gradient. It may be called from inside a node.
TensorList run_backward(const BackwardPass& pass);

}  // namespace meshgrad::internal
