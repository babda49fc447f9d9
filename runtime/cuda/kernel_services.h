// The little that the CUDA runtime needs from the kernels, which are a layer above it. kernels/cuda/ defines it.
#pragma once

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/reduce_op.h"

namespace meshgrad::cuda {

[[noreturn]] void throw_data_error(const DataError& error);

// Converts between dtypes.
void convert(const DenseTensor& in, const DenseTensor& out);

// Combines the rows of a matrix, as kernels::reduce does.
void reduce_rows(ReduceOp op, const DenseTensor& rows, const DenseTensor& out);

}  // namespace meshgrad::cuda
