// The tape: a graph of nodes, owned by the tensors that they made.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "meshgrad/dist_tensor/internal/make_tensor.h"

namespace meshgrad::internal {

using GradHook = std::function<DistTensor(const DistTensor&)>;

class Node : public RefCounted {
 public:
  Node();
  // Frees a chain of any length without recursion.
  ~Node() override;

  virtual std::string_view name() const = 0;
  // From one gradient for each output, of which some may be undefined, to one for each edge, in any layout. Edges that
  // are not `wanted` may be left undefined.
  virtual TensorList backward(std::span<DistTensor> grads, std::span<const bool> wanted) = 0;
  // Drops what was saved for backward, and sets `released` if there was anything.
  virtual void release() {}

  // Adds the next edge, which has no node if the input needs no gradient.
  void add_input(const DistTensor& input);
  // Makes this node the source of `output`, whose gradient will have `grad_spec`.
  void add_output(const DistTensor& output, SpecRef grad_spec);
  // Sets `partial_axes` for a cheap linear op: those along which its inputs are replicated and take a Partial too.
  void let_partial_through();

  // Greater than that of every node that this one leads to, and in the same order on every rank.
  std::uint64_t sequence;
  SmallVector<Edge, 2> edges;
  SmallVector<SpecRef, 1> grad_specs;
  // A gradient is put in its output's layout before `backward` gets it, except that a pending sum is left pending along
  // these axes, so that it can reach a leaf and join a bucket...
  AxisSet partial_axes = 0;
  // ...and that with this it comes just as it arrived.
  bool takes_any_layout = false;
  bool is_leaf = false;
  bool released = false;

  struct SlotHook {
    int slot;
    std::uint64_t id;
    GradHook function;
  };
  std::vector<SlotHook> hooks;

  // The node's position in the running backward pass.
  std::size_t visit = 0;
};

// The tensor's edge, which is empty if it needs no gradient.
Edge edge_of(const DistTensor& tensor);

// The values of `tensor`, whose gradient goes along `edge`.
DistTensor attached(const DistTensor& tensor, const Edge& edge);

}  // namespace meshgrad::internal
