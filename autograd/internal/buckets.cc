#include "meshgrad/autograd/internal/buckets.h"

#include <algorithm>

#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/communicator.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/runtime/internal/settings.h"

namespace meshgrad::internal {
namespace {

// Each gradient starts on a multiple of this many elements, which suits vector loads.
constexpr std::int64_t kAlignment = 16;

std::int64_t padded(std::int64_t count) { return (count + kAlignment - 1) / kAlignment * kAlignment; }

SpecRef kind_of(const Spec& spec) {
  Placements placements = spec.placements();
  std::ranges::replace_if(placements, &Placement::is_shard, Replicate());
  return make_spec({}, spec.dtype(), spec.device(), spec.mesh(), std::move(placements));
}

// Copies the tensors' shards into one zero-padded buffer, and makes them views of it.
DenseTensor flatten(std::span<DistTensor* const> tensors) {
  if (tensors.size() == 1 && is_sole_owner(*tensors[0])) return tensors[0]->local();
  std::int64_t total = 0;
  for (const DistTensor* tensor : tensors) total += padded(tensor->local().numel());
  DenseTensor flat = DenseTensor::empty({total}, tensors[0]->dtype(), tensors[0]->device());
  const DenseTensor zero = DenseTensor::empty({}, flat.dtype(), flat.device());
  kernels::fill(0, zero);
  std::vector<kernels::StridedCopy> copies;
  std::int64_t first = 0;
  for (DistTensor* tensor : tensors) {
    const DenseTensor shard = tensor->local();
    const std::int64_t count = shard.numel();
    if (count > 0) copies.push_back({{count}, {shard, 0, {1}}, {flat, first, {1}}});
    if (padded(count) > count) copies.push_back({{padded(count) - count}, {zero, 0, {0}}, {flat, first + count, {1}}});
    *tensor = make_tensor(spec_of(*tensor), flat.view(shard.shape(), first));
    first += padded(count);
  }
  kernels::copy_strided(copies);
  return flat;
}

}  // namespace

BucketSettings& bucket_settings() {
  static BucketSettings settings{
      static_cast<std::int64_t>(std::min(number_setting("MESHGRAD_BUCKET_MB", 16), 1e6) * (1 << 20)),
      !switch_setting("MESHGRAD_NO_OVERLAP")};
  return settings;
}

void GradientBuckets::add(Leaf& leaf, DistTensor grad) {
  const std::int64_t bytes = largest_shard(grad.spec()) * element_size(grad.dtype());
  SpecRef kind = kind_of(grad.spec());
  // A gradient that fills a bucket by itself is reduced where it lies.
  auto bucket = bytes < bucket_settings().bytes ? std::ranges::find(open_, kind, &Bucket::kind) : open_.end();
  if (bucket == open_.end()) bucket = open_.insert(open_.end(), {std::move(kind)});
  bucket->members.push_back({&leaf, std::move(grad)});
  bucket->bytes += bytes;
  if (bucket->bytes < bucket_settings().bytes) return;
  launch(std::move(*bucket));
  open_.erase(bucket);
}

void GradientBuckets::launch(Bucket bucket) {
  std::vector<DistTensor*> grads;
  grads.reserve(bucket.members.size());
  for (Member& member : bucket.members) grads.push_back(&member.grad);
  const DenseTensor flat = flatten(grads);
  MESHGRAD_VLOG(1, "bucket of ", grads.size(), " gradients: ", flat.nbytes(), " bytes of ", flat.dtype(), ' ',
                bucket.kind->dist_attr());
  if (const Mesh& mesh = bucket.kind->mesh(); mesh.contains_this_rank()) {
    // Always the asynchronous form, whose order of additions may differ from the blocking one's.
    for (Communicator* group : reduction_groups(mesh, partial_axes(*bucket.kind))) {
      internal::finish(bucket.pending);
      bucket.pending = group->all_reduce(flat, flat, ReduceOp::kSum, Mode::kAsync);
    }
    if (!bucket_settings().overlap) internal::finish(bucket.pending);
  }
  launched_.push_back(std::move(bucket));
}

void GradientBuckets::progress() {
  if (!launched_.empty() && launched_.back().pending) launched_.back().pending->progress();
}

void GradientBuckets::finish() {
  for (Bucket& bucket : open_) launch(std::move(bucket));
  open_.clear();
  for (Bucket& bucket : launched_) {
    internal::finish(bucket.pending);
    for (const Member& member : bucket.members) {
      member.leaf->accumulate(make_tensor(member.leaf->grad_specs[0], member.grad.local()));
    }
  }
  launched_.clear();
}

}  // namespace meshgrad::internal
