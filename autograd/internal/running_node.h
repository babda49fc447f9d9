// What the backward pass tells the node whose gradient it is computing.
#pragma once

#include <string_view>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad::internal {

// Its name, or empty.
inline constinit std::string_view running_node;

// The gradient that its input has gathered so far, from other nodes or from earlier passes. The node may add its own
// term to that, and give none. Null if there is none to add to; the answer is the same on every rank.
DistTensor* gradient_so_far(int input);

}  // namespace meshgrad::internal
