#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

// For floats. `dim` is kept whole.
DistTensor softmax(const DistTensor& x, int dim);
DistTensor log_softmax(const DistTensor& x, int dim);

}  // namespace meshgrad
