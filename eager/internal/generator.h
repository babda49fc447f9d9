#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "meshgrad/kernels/internal/random.h"

namespace meshgrad::internal {

struct DrawId {
  kernels::RandomKey key;
  std::int64_t first_row = 0;

  // For the box at `offset` of a tensor of `shape`.
  kernels::Draw at(const Shape& shape, const Shape& offset) const {
    return {key, shape, offset.empty() ? offset : offset.with(0, offset[0] + first_row)};
  }
};

// Takes the next draw.
DrawId next_draw();

// Refuses a probability outside [0, 1].
void check_probability(std::string_view op, double p);

// Dropout by a draw that has been taken already. `p` is below 1.
DistTensor dropout_with(const DistTensor& x, double p, DrawId draw);

}  // namespace meshgrad::internal
