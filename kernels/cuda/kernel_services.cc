#include "meshgrad/runtime/cuda/kernel_services.h"

#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/indexing.h"

namespace meshgrad::cuda {

void throw_data_error(const DataError& error) { kernels::throw_bad_id(error.label, error.id, error.total); }

void convert(const DenseTensor& in, const DenseTensor& out) { kernels::cast(in, out); }

}  // namespace meshgrad::cuda
