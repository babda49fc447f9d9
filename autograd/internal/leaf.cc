#include "meshgrad/autograd/internal/leaf.h"

#include "meshgrad/autograd/internal/buckets.h"
#include "meshgrad/autograd/internal/builtin_nodes.h"
#include "meshgrad/autograd/internal/modes.h"

namespace meshgrad::internal {

Leaf::Leaf(const Spec& spec) {
  grad_specs.push_back(without_partial(spec));
  partial_axes = ~AxisSet{0};
  is_leaf = true;
}

void Leaf::accumulate(DistTensor addend) {
  if (sink) return sink->accumulate(std::move(addend));
  grad_ = grad_.defined() ? add_gradients(std::move(grad_), std::move(addend), *grad_specs[0]) : std::move(addend);
}

DistTensor Leaf::read() {
  Leaf* const self = this;
  if (deferred.defined()) reduce_deferred({&self, 1});
  return sink ? sink->read() : grad_;
}

void Leaf::clear() {
  deferred = {};
  grad_ = {};
  if (sink) sink->clear();
}

void reduce_deferred(std::span<Leaf* const> leaves) {
  const Scoped<Modes> scoped(modes, {.grad = false});
  GradientBuckets buckets;
  for (Leaf* leaf : leaves) {
    if (leaf != nullptr && leaf->deferred.defined()) buckets.add(*leaf, std::exchange(leaf->deferred, {}));
  }
  buckets.finish();
}

}  // namespace meshgrad::internal
