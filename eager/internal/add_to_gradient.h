#pragma once

#include "meshgrad/autograd/internal/running_node.h"
#include "meshgrad/eager/internal/op_type.h"

namespace meshgrad::internal {

// If the op's one output could be added to `sum` as it lies, sets `adds`, runs the op on that memory and returns an
// undefined tensor. Otherwise it is dispatch_one.
DistTensor dispatch_adding(const OpCall& call, std::span<const DistTensor* const> inputs, DistTensor* sum, bool& adds);

// Applies an op that gives the gradient of the running node's `input`. Where that input already has a gradient, the
// op's member `adds` tells its kernel to add to the output, which saves a tensor and two passes over it.
template <class Op, class... Inputs>
DistTensor apply_for_gradient(int input, Op op, const Inputs&... inputs) {
  const DistTensor* const list[] = {&inputs...};
  return call_op(op, list, [&](const OpCall& call, std::span<const DistTensor* const> all) {
    return dispatch_adding(call, all, gradient_so_far(input), op.adds);
  });
}

}  // namespace meshgrad::internal
