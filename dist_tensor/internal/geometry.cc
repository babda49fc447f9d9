#include "meshgrad/dist_tensor/internal/geometry.h"

#include <algorithm>

namespace meshgrad::internal {

Interval piece_of(std::int64_t size, int pieces, int index) {
  const std::int64_t full = (size + pieces - 1) / pieces;
  const std::int64_t first = std::min(size, full * index);
  return {first, std::min(full, size - first)};
}

Box box_at(const Shape& shape, const DistAttr& attr, std::span<const int> coordinate) {
  Box box{Shape::filled(shape.ndim(), 0), shape};
  for (std::size_t axis = 0; axis < attr.placements.size(); ++axis) {
    if (!attr.placements[axis].is_shard()) continue;
    const int dim = attr.placements[axis].dim();
    const Interval piece = piece_of(box.size[dim], attr.mesh.axes()[axis].size, coordinate[axis]);
    box.offset[dim] += piece.first;
    box.size[dim] = piece.size;
  }
  return box;
}

Box intersection(const Box& a, const Box& b) {
  Box common = a;
  for (int dim = 0; dim < a.size.ndim(); ++dim) {
    common.offset[dim] = std::max(a.offset[dim], b.offset[dim]);
    const std::int64_t end = std::min(a.offset[dim] + a.size[dim], b.offset[dim] + b.size[dim]);
    common.size[dim] = std::max<std::int64_t>(0, end - common.offset[dim]);
  }
  return common;
}

std::int64_t largest_shard(const Spec& spec) {
  static constexpr int kOrigin[Mesh::kMaxAxes] = {};
  return box_at(spec, kOrigin).size.numel();
}

}  // namespace meshgrad::internal
