#include "meshgrad/reshard/internal/shard_bundle.h"

#include <bit>

#include "meshgrad/dist_tensor/internal/axis_sets.h"
#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/dims.h"
#include "meshgrad/runtime/internal/dry_job.h"

namespace meshgrad::internal {

ShardBundle::ShardBundle(std::vector<SpecRef> sharded, AxisSet axes)
    : specs_(std::move(sharded)), axes_(axes), group_(&group_along(specs_[0]->mesh(), axes)) {
  const Mesh& mesh = specs_[0]->mesh();
  std::vector<int> coordinate = mesh.coordinate();
  for (int member = 0; member < group().size(); ++member) {
    for (int axis = mesh.num_axes() - 1, rest = member; axis >= 0; --axis) {
      if ((axes & axis_bit(axis)) == 0) continue;
      coordinate[axis] = rest % mesh.axes()[axis].size;
      rest /= mesh.axes()[axis].size;
    }
    const std::int64_t start = total_;
    for (const SpecRef& spec : specs_) {
      pieces_.push_back({box_at(*spec, coordinate), total_});
      total_ += pieces_.back().box.size.numel();
    }
    counts_.push_back(total_ - start);
  }
}

bool ShardBundle::goes_alone(const Spec& sharded, AxisSet axes) {
  constexpr std::int64_t kLarge = 2 << 20;
  if (sharded.device() != Device::kCpu || axes == 0) return false;
  std::int64_t bytes = largest_shard(sharded) * element_size(sharded.dtype());
  for (int axis = 0; axis < sharded.mesh().num_axes(); ++axis) {
    if ((axes & axis_bit(axis)) != 0) bytes *= sharded.mesh().axes()[axis].size;
  }
  return bytes >= kLarge && sharded.placements()[std::countr_zero(axes)].dim() == 0;
}

DenseTensor ShardBundle::allocate_all() const {
  return empty_buffer({total_}, specs_[0]->dtype(), specs_[0]->device());
}

DenseTensor ShardBundle::allocate_own() const {
  return empty_buffer({counts_[group().index()]}, specs_[0]->dtype(), specs_[0]->device());
}

DenseTensor ShardBundle::own_part(const DenseTensor& all) const {
  return all.view({counts_[group().index()]}, piece(group().index(), 0).first);
}

DenseTensor ShardBundle::shard_in(const DenseTensor& own, std::size_t tensor) const {
  const Piece& mine = piece(group().index(), tensor);
  return own.view(mine.box.size, mine.first - piece(group().index(), 0).first);
}

void ShardBundle::copy(std::span<const DistTensor> wholes, const DenseTensor& all, bool into_bundle) const {
  std::vector<kernels::StridedCopy> copies;
  for (std::size_t tensor = 0; tensor < specs_.size(); ++tensor) {
    const DenseTensor& whole = wholes[tensor].local();
    const Shape strides = contiguous_strides(whole.shape());
    const int dim = specs_[tensor]->placements()[std::countr_zero(axes_)].dim();
    for (int rank = 0; rank < group().size(); ++rank) {
      const auto& [box, first] = piece(rank, tensor);
      if (box.size.numel() == 0) continue;
      copies.push_back(
          {box.size, {whole, box.offset[dim] * strides[dim], strides}, {all, first, contiguous_strides(box.size)}});
      if (!into_bundle) std::swap(copies.back().from, copies.back().to);
    }
  }
  kernels::copy_strided(copies);
}

}  // namespace meshgrad::internal
