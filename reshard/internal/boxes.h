// Copies between shards, and the flat buffers in which boxes travel.
#pragma once

#include <span>

#include "meshgrad/dist_tensor/spec.h"
#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad::internal {

// A tensor that holds the global indices in `box`.
struct Held {
  const DenseTensor& tensor;
  const Box& box;
};

// Copies the indices that both hold.
void copy_overlap(Held from, Held to);

// The parts, one after another. It is a view of the shard if they lie that way already.
DenseTensor pack(Held shard, std::span<const Box> parts);

// Where to receive the parts, one after another: a view of the shard if they lie that way, and otherwise a new buffer.
DenseTensor landing_for(Held shard, std::span<const Box> parts);

// Moves what was received in such a buffer to its place.
void unpack(const DenseTensor& landing, Held shard, std::span<const Box> parts);

}  // namespace meshgrad::internal
