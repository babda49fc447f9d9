#include "meshgrad/reshard/internal/boxes.h"

#include <optional>

#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/dims.h"
#include "meshgrad/runtime/internal/dry_job.h"

namespace meshgrad::internal {
namespace {

kernels::Strided locate(Held shard, const Box& part) {
  kernels::Strided place{shard.tensor, 0, contiguous_strides(shard.box.size)};
  for (int dim = 0; dim < part.size.ndim(); ++dim) {
    place.first += (part.offset[dim] - shard.box.offset[dim]) * place.strides[dim];
  }
  return place;
}

bool is_one_run(const Shape& part, const Shape& whole) {
  int dim = 0;
  while (dim < part.ndim() && part[dim] == 1) ++dim;
  return dim == part.ndim() || part.numel(dim + 1, part.ndim()) == whole.numel(dim + 1, whole.ndim());
}

std::int64_t total_size(std::span<const Box> parts) {
  std::int64_t total = 0;
  for (const Box& part : parts) total += part.size.numel();
  return total;
}

std::optional<DenseTensor> as_view(Held shard, std::span<const Box> parts) {
  std::int64_t first = 0;
  std::int64_t size = 0;
  for (const Box& part : parts) {
    if (part.size.numel() == 0) continue;
    const std::int64_t start = locate(shard, part).first;
    if (size == 0) first = start;
    if (start != first + size || !is_one_run(part.size, shard.box.size)) return std::nullopt;
    size += part.size.numel();
  }
  return shard.tensor.view({size}, first);
}

DenseTensor new_buffer(Held shard, std::span<const Box> parts) {
  return empty_buffer({total_size(parts)}, shard.tensor.dtype(), shard.tensor.device());
}

void copy_parts(Held shard, std::span<const Box> parts, const DenseTensor& flat, bool into_shard) {
  std::vector<kernels::StridedCopy> copies;
  std::int64_t first = 0;
  for (const Box& part : parts) {
    if (part.size.numel() == 0) continue;
    copies.push_back({part.size, locate(shard, part), {flat, first, contiguous_strides(part.size)}});
    if (into_shard) std::swap(copies.back().from, copies.back().to);
    first += part.size.numel();
  }
  kernels::copy_strided(copies);
}

}  // namespace

void copy_overlap(Held from, Held to) {
  const Box part = intersection(from.box, to.box);
  if (part.size.numel() == 0) return;
  const kernels::StridedCopy copy{part.size, locate(from, part), locate(to, part)};
  kernels::copy_strided({&copy, 1});
}

DenseTensor pack(Held shard, std::span<const Box> parts) {
  if (std::optional<DenseTensor> view = as_view(shard, parts)) return *std::move(view);
  DenseTensor flat = new_buffer(shard, parts);
  copy_parts(shard, parts, flat, false);
  return flat;
}

// A collective delivers each rank's part as one flat run, one after another, and the "landing" is the memory that it
// writes to. Take an all-gather of a [4, 6] tensor from two ranks:
//
//   Split by rows      the parts are rows 0-1 and 2-3, which is their order in the result, so they land in it directly
//   Split by columns   each row needs 3 elements of each part, so they land in a buffer, and `unpack` copies them over
DenseTensor landing_for(Held shard, std::span<const Box> parts) {
  std::optional<DenseTensor> view = as_view(shard, parts);
  return view ? *std::move(view) : new_buffer(shard, parts);
}

void unpack(const DenseTensor& landing, Held shard, std::span<const Box> parts) {
  if (&storage_of(landing) != &storage_of(shard.tensor)) copy_parts(shard, parts, landing, true);
}

}  // namespace meshgrad::internal
