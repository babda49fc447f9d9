// Which global indices each rank holds. Kernels, reshards and random numbers all get them from here.
#pragma once

#include <span>

#include "meshgrad/dist_tensor/spec.h"

namespace meshgrad::internal {

struct Interval {
  std::int64_t first;
  std::int64_t size;
};

// Piece `index` of `size` elements cut into `pieces`.
Interval piece_of(std::int64_t size, int pieces, int index);

Box box_at(const Shape& shape, const DistAttr& attr, std::span<const int> coordinate);

inline Box box_at(const Spec& spec, std::span<const int> coordinate) {
  return box_at(spec.shape(), spec.dist_attr(), coordinate);
}

Box intersection(const Box& a, const Box& b);

// The size of the first rank's shard, which no other exceeds. Unlike a local size, all ranks agree on it.
std::int64_t largest_shard(const Spec& spec);

}  // namespace meshgrad::internal
