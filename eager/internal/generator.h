#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "meshgrad/kernels/internal/random.h"

namespace meshgrad::internal {

// Takes the next draw.
kernels::RandomKey next_random_key();

// Refuses a probability outside [0, 1].
void check_probability(std::string_view op, double p);

// Dropout by a draw that has been taken already. `p` is below 1.
DistTensor dropout_with(const DistTensor& x, double p, kernels::RandomKey key);

}  // namespace meshgrad::internal
