#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad::internal {

// `embedding` as a step of another op. The error for a bad id starts with `label`, which must never be freed.
DistTensor labelled_embedding(const DistTensor& ids, const DistTensor& table, const char* label);

}  // namespace meshgrad::internal
