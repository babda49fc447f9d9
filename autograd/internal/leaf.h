#pragma once

#include "meshgrad/autograd/internal/node.h"

namespace meshgrad::internal {

// Keeps a leaf's gradient in the leaf's stead, as an optimizer with flat buffers does.
class GradientSink : public RefCounted {
 public:
  // The axes along which it takes a pending sum, and sees to the reduction itself.
  virtual AxisSet pending_axes() const = 0;
  virtual void accumulate(DistTensor addend) = 0;
  // The sum so far in the leaf's layout, or an undefined tensor. Collective.
  virtual DistTensor read() = 0;
  virtual void clear() = 0;
};

// Where a tensor that no op made collects its gradient.
class Leaf final : public Node {
 public:
  explicit Leaf(const Spec& spec);

  std::string_view name() const override { return "leaf"; }
  TensorList backward(std::span<DistTensor> /*grads*/, std::span<const bool> /*wanted*/) override { return {}; }

  // Adds a gradient that has the leaf's layout, but for what the sink lets stay pending. Without a sink nothing else
  // may see its memory, as clipping writes to it.
  void accumulate(DistTensor addend);
  // The whole gradient so far. Collective if any of it is still pending.
  DistTensor read();
  void clear();
  // The deferred sum if there is one, and otherwise the gradient unless a sink has it. It may be undefined.
  DistTensor& latest_sum() { return deferred.defined() ? deferred : grad_; }

  DistTensor deferred;  // a pending sum, left by DeferGradReduction
  Ref<GradientSink> sink;

 private:
  DistTensor grad_;
};

// Of a leaf. Null if it has never required a gradient.
inline Leaf* leaf_node(const DistTensor& leaf) {
  edge_of(leaf);
  return static_cast<Leaf*>(impl_of(leaf).edge.node.get());
}

// Reduces the deferred gradients of these leaves, in buckets.
void reduce_deferred(std::span<Leaf* const> leaves);

}  // namespace meshgrad::internal
