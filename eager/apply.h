// The one door through which every op runs, the library's and users' alike.
#pragma once

#include <concepts>
#include <functional>
#include <string>

#include "meshgrad/eager/internal/op_type.h"

namespace meshgrad {

// Runs an op that has one output. The inputs share a mesh and a device. Collective over the mesh.
template <class Op, std::same_as<DistTensor>... Inputs>
DistTensor apply(const Op& op, const DistTensor& first, const Inputs&... rest) {
  const DistTensor* const inputs[] = {&first, &rest...};
  return internal::call_op(op, std::span<const DistTensor* const>(inputs), internal::dispatch_one);
}

// Runs an op on a list of inputs, and returns all its outputs.
template <class Op>
TensorList apply_all(const Op& op, std::span<const DistTensor> inputs) {
  return internal::call_op(op, inputs, internal::dispatch_list);
}
template <class Op>
TensorList apply_all(const Op& op, std::initializer_list<DistTensor> inputs) {
  return apply_all(op, std::span<const DistTensor>(inputs));
}

// Lists the ways in which an op may run along one mesh axis. All Replicate is always allowed.
using ShardingFunction = std::function<std::vector<Sharding>(Specs in)>;

// Gives the op named `op` these shardings in place of those that its rule implies; the rule still gives the output
// shapes. It works for built-in ops and fused backwards too, by the names that VLOG shows. An empty function restores
// the rule. Every rank makes the same call.
void register_sharding(const std::string& op, ShardingFunction shardings);

}  // namespace meshgrad
