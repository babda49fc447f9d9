// Matrix products of floats of one dtype.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

// As torch.matmul: vectors, matrices, and batches that broadcast.
DistTensor matmul(const DistTensor& a, const DistTensor& b);

// x [..., in] times the transpose of weight [out, in], plus an optional bias [out]. Both `in` and `out` may be several
// dims, such as [heads, size], so that either can be sharded by head: `in` is the last `in_dims` of x and of the
// weight.
DistTensor linear(const DistTensor& x, const DistTensor& weight, const DistTensor& bias = {}, int in_dims = 1);

}  // namespace meshgrad
