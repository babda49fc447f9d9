// Gradients. Each has its tensor's dist attr, with Replicate in place of Partial. Every rank makes these calls.
#pragma once

#include <functional>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

struct BackwardOptions {
  // Keeps what ops saved, so that the same graph can run backward again.
  bool retain_graph = false;
  // Records the backward pass, so that gradients can be differentiated. It retains the graph too.
  bool create_graph = false;
};

// Adds the gradient of a one-element `loss` to each leaf that requires one.
void backward(const DistTensor& loss, const BackwardOptions& options = {});
// The same for the sum of each output times its seed, which has the output's shape, dtype and mesh, in any layout. An
// undefined or missing seed stands for 1, and needs a one-element output.
void backward(const DistTensor& output, const DistTensor& seed, const BackwardOptions& options = {});
void backward_all(const std::vector<DistTensor>& outputs, const std::vector<DistTensor>& seeds = {},
                  const BackwardOptions& options = {});

// Returns the gradients of `inputs`, which need not be leaves, and changes no leaf's. An input that the outputs do not
// depend on gets zeros.
std::vector<DistTensor> gradients(const std::vector<DistTensor>& outputs, const std::vector<DistTensor>& inputs,
                                  const std::vector<DistTensor>& seeds = {}, const BackwardOptions& options = {});

// What backward has accumulated in a leaf. Undefined if nothing has.
DistTensor grad(const DistTensor& leaf);
// Replaces it with a copy of `grad`, which may have any placements, or with nothing if that is undefined.
void set_grad(const DistTensor& leaf, const DistTensor& grad);

// The same values and memory, cut from the tape.
DistTensor detach(const DistTensor& x);

// Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  void remove() const;

 private:
  friend HookHandle register_hook(const DistTensor&, std::function<DistTensor(const DistTensor&)>);

  internal::Ref<internal::Node> node_;
  std::uint64_t id_ = 0;
};

// Calls `hook` with the tensor's whole gradient in each backward pass. What it returns, unless undefined, replaces that
// gradient. A leaf with a hook is reduced by itself, outside the buckets.
HookHandle register_hook(const DistTensor& x, std::function<DistTensor(const DistTensor&)> hook);

}  // namespace meshgrad
