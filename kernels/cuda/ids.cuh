#pragma once

#include "meshgrad/kernels/cuda/launch.cuh"
#include "meshgrad/kernels/internal/indexing.h"

namespace meshgrad::cuda {

// The ids that a shard holds, as a kernel sees them.
struct HeldIds {
  kernels::IdRange range;
  int64_t count = 0;
  DataError* error = data_error();

  // The id's position in the shard, or -1. An id outside the whole is flagged for the next host read.
  __device__ int64_t locate(int64_t id) const {
    if (id >= 0 && id < range.total) return id >= range.first && id - range.first < count ? id - range.first : -1;
    if (atomicCAS(&error->raised, 0, 1) == 0) {
      error->id = id;
      error->total = range.total;
      error->label = range.label;
    }
    return -1;
  }
};

}  // namespace meshgrad::cuda
