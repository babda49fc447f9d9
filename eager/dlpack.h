// Sharing a shard's memory with another library through DLPack 1. Include <dlpack/dlpack.h> to look inside the struct.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

struct DLManagedTensorVersioned;

namespace meshgrad {

// This rank's shard, without a copy. It keeps the memory alive until its deleter is called, which must happen on the
// thread that drives meshgrad. A GPU has finished writing it by the time that this returns. Autograd does not see
// writes through it.
[[nodiscard]] DLManagedTensorVersioned* to_dlpack(const DistTensor& x);

// A tensor on Mesh::local() over the same memory, for from_local. It must be contiguous, writable, and on the CPU or
// this rank's GPU, where all work on it must have finished. The result owns `tensor` and calls its deleter; if this
// throws, the caller still owns it.
DistTensor from_dlpack(DLManagedTensorVersioned* tensor);

}  // namespace meshgrad
