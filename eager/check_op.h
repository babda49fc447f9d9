// A test for an op's sharding rule and gradient.
#pragma once

#include <functional>
#include <optional>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

struct CheckOpOptions {
  // Whether to check the gradients of the float inputs.
  bool gradients = true;
  // Where the inputs have more combinations of placements than this, a fixed sample is tried.
  int max_layouts = 200;
  // An error may be this times 1 + the largest magnitude. By default it suits the dtype: 1e-9 in float64.
  std::optional<double> tolerance;
};

// Calls `op` with the values of `inputs` under every placement on their mesh, with Partial reduced and kept, and
// compares its outputs and gradients with those for replicated inputs. It compares those gradients in turn with finite
// differences, unless a tensor is 16-bit; give it small float64 inputs that lie away from any kink. Every call sees the
// same random state. The Error that it throws, on every rank, names the simplest placements that fail.
//
//   check_op([](const TensorList& in) { return apply(MyOp{}, in[0], in[1]); }, {x, y});
void check_op(const std::function<DistTensor(const TensorList&)>& op, const TensorList& inputs,
              const CheckOpOptions& options = {});
void check_op(const std::function<TensorList(const TensorList&)>& op, const TensorList& inputs,
              const CheckOpOptions& options = {});

}  // namespace meshgrad
