#include "meshgrad/autograd/internal/buckets.h"

#include <algorithm>
#include <cstdlib>

#include "meshgrad/autograd/internal/builtin_nodes.h"
#include "meshgrad/autograd/internal/flat_bucket.h"
#include "meshgrad/autograd/internal/modes.h"
#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/dist_tensor/internal/shared_facts.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/reshard/internal/shard_bundle.h"
#include "meshgrad/runtime/internal/call_log.h"
#include "meshgrad/runtime/internal/communicator.h"
#include "meshgrad/runtime/internal/dry_observer.h"
#include "meshgrad/runtime/internal/host.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/runtime/internal/settings.h"
#include "meshgrad/runtime/runtime.h"

namespace meshgrad::internal {
namespace {

// Each gradient starts on a multiple of this many elements, which suits vector loads.
constexpr std::int64_t kAlignment = 16;
constexpr std::int64_t kLargeOnCpu = 2 << 20;

constexpr std::int64_t kBytesBetweenHosts = 1 << 20;
// Between hosts, this many earlier reduce-scatters stay in flight when another starts, so that the link never idles.
constexpr std::size_t kInFlightBetweenHosts = 4;

bool is_between_hosts(Device device) {
  if (device != Device::kCpu) return false;
  return is_dry() ? dry_observer != nullptr && dry_observer->spans_hosts() : host_position().ranks < world_size();
}

std::int64_t padded(std::int64_t count) { return (count + kAlignment - 1) / kAlignment * kAlignment; }

SpecRef kind_of(const Spec& spec, AxisSet axes) {
  Placements placements(spec.placements().size());
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if ((axes & axis_bit(axis)) != 0) placements[axis] = Partial();
  }
  return make_spec({}, spec.dtype(), spec.device(), spec.mesh(), std::move(placements));
}

// The axes along which a pending sum can be scattered straight into the leaf's shards: all those that cut one dim.
AxisSet scatter_axes(const Spec& leaf, const Spec& arrived) {
  for (const Placement cut : leaf.placements()) {
    if (!cut.is_shard()) continue;
    AxisSet cutting = 0;
    bool is_pending = true;
    for (int axis = 0; axis < leaf.mesh().num_axes(); ++axis) {
      if (leaf.placements()[axis] != cut || leaf.mesh().axes()[axis].size == 1) continue;
      cutting |= axis_bit(axis);
      is_pending &= arrived.placements()[axis] == Partial();
    }
    if (cutting != 0 && is_pending) return cutting;
  }
  return 0;
}

// Copies the tensors' shards into one zero-padded buffer, and makes them views of it.
DenseTensor flatten(std::span<DistTensor* const> tensors) {
  if (tensors.size() == 1) {
    // Unpadded whether or not it is copied: ranks may differ in who else holds it, but must agree on the size.
    DistTensor& only = *tensors[0];
    if (!is_sole_owner(only)) only = make_tensor(spec_of(only), only.local().clone());
    return only.local();
  }
  std::int64_t total = 0;
  for (const DistTensor* tensor : tensors) total += padded(tensor->local().numel());
  DenseTensor flat = empty_buffer({total}, tensors[0]->dtype(), tensors[0]->device());
  const DenseTensor zero = empty_buffer({}, flat.dtype(), flat.device());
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
      !switch_setting("MESHGRAD_NO_OVERLAP"), std::getenv("MESHGRAD_BUCKET_MB") == nullptr};
  return settings;
}

std::int64_t bucket_bytes(Device device) {
  return bucket_settings().is_default && is_between_hosts(device) ? kBytesBetweenHosts : bucket_settings().bytes;
}

void GradientBuckets::expect(const Leaf& leaf) {
  if (leaf.pending_axes() == 0) return;
  auto bucket = std::ranges::find(open_, leaf.bucket, &Bucket::flat);
  if (bucket == open_.end()) bucket = open_.insert(open_.end(), {.route = Route::kToOwners, .flat = leaf.bucket});
  ++bucket->awaited;
}

// Take a weight on the mesh {dp, tp} whose gradient arrives as {dp:P, tp:S0}: each data-parallel rank has its own term.
//
//   The weight                             The gradient
//   {dp:S1, tp:S0}, as under ZeRO-3        joins a bucket that is reduce-scattered into those shards
//   {dp:R, tp:S0}                          joins a bucket that is all-reduced
//   the same, under DeferGradReduction     waits in the leaf for a later pass
//   the same, in a flat bucket (ZeRO-1)    goes to the leaf still pending; the flat bucket reduces it
//
// A gradient that arrives with no pending sum goes to the leaf at once.
void GradientBuckets::add(Leaf& leaf, DistTensor grad) {
  constexpr Cause kCause{kGradientOf, "a leaf"};
  grad = leaf.with_deferred(std::move(grad));
  if (!grad.defined()) return deliver(leaf, {});
  const SpecRef spec = with_dtype(*leaf.grad_specs[0], grad.dtype());
  // A recorded pass reduces each gradient by itself, so that the reduction is on the tape.
  const AxisSet may_wait = modes.grad ? 0 : data_of(spec->mesh()).long_axes;
  // The leaf's layout, but still pending along the axes where the leaf is replicated.
  const SpecRef pending = keeping_partial(*spec, grad.spec(), may_wait);

  // The first case, ZeRO-3. It is never deferred: keeping the whole gradient would take the memory that sharding the
  // leaf was meant to save.
  if (const AxisSet axes = may_wait == 0 ? 0 : scatter_axes(*spec, grad.spec()); axes != 0) {
    Placements placements = pending->placements();
    for (int axis = 0; axis < std::ssize(placements); ++axis) {
      if ((axes & axis_bit(axis)) != 0) placements[axis] = Partial();
    }
    grad = conform(std::move(grad), *with_placements(*spec, std::move(placements)), kCause);
    return enqueue({&leaf, std::move(grad), pending}, axes, Route::kToShards);
  }

  grad = conform(std::move(grad), *pending, kCause);
  // The leaf can take a sum that is still pending only along the axes of its flat bucket, if it has one. Any other
  // pending axis needs an all-reduce: in a later pass under DeferGradReduction, and otherwise in a bucket now.
  const SpecRef accepted = keeping_partial(*spec, *pending, leaf.pending_axes());
  const AxisSet to_all_reduce = partial_axes(*pending) & ~partial_axes(*accepted);
  if (to_all_reduce != 0 && modes.defer_reduction) {
    leaf.deferred = std::move(grad);
    return deliver(leaf, {});
  }
  if (to_all_reduce != 0) return enqueue({&leaf, std::move(grad), accepted}, to_all_reduce, Route::kToAll);

  // Nothing is left to reduce here. Clipping writes to a leaf's gradient, so it needs memory of its own: the gradient
  // of a + b, for one, is the same tensor for both. A pending sum gets its own memory when its flat bucket is packed.
  const auto is_shared = [&] { return !is_sole_owner(grad) || (grad.requires_grad() && !modes.grad); };
  if (partial_axes(*pending) == 0 && is_shared())
    grad = attached(make_tensor(pending, grad.local().clone()), modes.grad ? edge_of(grad) : Edge());
  deliver(leaf, std::move(grad));
}

// The leaf gets all that this pass has for it, and launches its flat bucket if it is the last to.
void GradientBuckets::deliver(Leaf& leaf, DistTensor grad) {
  if (grad.defined()) leaf.accumulate(std::move(grad));
  if (leaf.pending_axes() == 0) return;
  const auto bucket = std::ranges::find(open_, leaf.bucket, &Bucket::flat);
  if (bucket != open_.end() && --bucket->awaited == 0) launch(bucket);
}

void GradientBuckets::enqueue(Member member, AxisSet axes, Route route) {
  const Spec& spec = member.grad.spec();
  const std::int64_t bytes = largest_shard(spec) * element_size(spec.dtype());
  // Whole gradients of sharded leaves are memory that their owner meant to save, so fewer of them wait.
  const std::int64_t capacity = bucket_bytes(spec.device()) / (route == Route::kToShards ? 2 : 1);
  SpecRef kind = kind_of(spec, axes);
  const auto takes_it = [&](const Bucket& open) { return open.kind == kind && open.route == route; };
  // A gradient that fills a bucket by itself is reduced where it lies. So is any large one on the CPU, for which a copy
  // costs more than a call.
  const bool is_large = route == Route::kToAll ? spec.device() == Device::kCpu && bytes >= kLargeOnCpu
                                               : ShardBundle::goes_alone(*member.reduced, axes);
  const bool alone = bytes >= capacity || is_large;
  auto bucket = alone ? open_.end() : std::ranges::find_if(open_, takes_it);
  if (bucket == open_.end()) bucket = open_.insert(open_.end(), {route, std::move(kind)});
  bucket->members.push_back(std::move(member));
  bucket->bytes += bytes;
  if (alone || bucket->bytes >= capacity) launch(bucket);
}

void GradientBuckets::launch(std::vector<Bucket>::iterator open) {
  Bucket bucket = std::move(*open);
  open_.erase(open);
  const CauseScope cause("bucket of", "gradients");
  if (bucket.route == Route::kToOwners) {
    bucket.flat->pack();
    if (scatters_flat_) bucket.pending = bucket.flat->scatter();
  } else {
    MESHGRAD_VLOG(1, "bucket of ", bucket.members.size(), " gradients, ",
                  bucket.route == Route::kToShards ? "scattered: " : "summed: ", bucket.bytes, " bytes of ",
                  bucket.kind->dtype(), ' ', bucket.kind->dist_attr());
    std::vector<std::uint32_t> serials;
    for (const Member& member : bucket.members) {
      serials.push_back(member.leaf->serial);
      member.leaf->was_summed_over_ranks = true;
    }
    note_gradients(bucket.kind->mesh(), partial_axes(*bucket.kind), serials);
    if (bucket.kind->mesh().contains_this_rank())
      bucket.route == Route::kToShards ? start_reduce_scatter(bucket) : start_all_reduce(bucket);
  }
  if (!bucket_settings().overlap) internal::finish(bucket.pending);
  launched_.push_back(std::move(bucket));
}

// Buckets always use the asynchronous collectives, whose order of additions may differ from the blocking ones'.
void GradientBuckets::start_all_reduce(Bucket& bucket) {
  std::vector<DistTensor*> grads;
  grads.reserve(bucket.members.size());
  for (Member& member : bucket.members) grads.push_back(&member.grad);
  const DenseTensor flat = flatten(grads);
  for (Communicator* group : reduction_groups(bucket.kind->mesh(), partial_axes(*bucket.kind))) {
    internal::finish(bucket.pending);
    bucket.pending = group->all_reduce(flat, flat, ReduceOp::kSum, Mode::kAsync);
  }
}

void GradientBuckets::start_reduce_scatter(Bucket& bucket) {
  // Finishing earlier buckets frees their send buffers.
  const std::size_t kept = is_between_hosts(bucket.kind->device()) ? kInFlightBetweenHosts : 0;
  for (std::size_t i = 0; i + kept < launched_.size(); ++i) internal::finish(launched_[i].pending);
  std::vector<SpecRef> sharded;
  std::vector<DistTensor> wholes;
  for (Member& member : bucket.members) {
    sharded.push_back(member.reduced);
    wholes.push_back(std::move(member.grad));
  }
  const ShardBundle bundle(std::move(sharded), partial_axes(*bucket.kind));
  const DenseTensor& first = wholes[0].local();
  const DenseTensor all = bundle.is_like_whole() ? first.view({first.numel()}) : bundle.allocate_all();
  if (!bundle.is_like_whole()) bundle.split(wholes, all);
  wholes.clear();
  const DenseTensor mine = bundle.allocate_own();
  bucket.pending = bundle.group().reduce_scatter(all, mine, bundle.counts(), ReduceOp::kSum, Mode::kAsync);
  for (std::size_t i = 0; i < bucket.members.size(); ++i) {
    bucket.members[i].grad = make_tensor(bucket.members[i].reduced, bundle.shard_in(mine, i));
  }
}

void GradientBuckets::progress() {
  if (!launched_.empty() && launched_.back().pending) launched_.back().pending->progress();
}

void GradientBuckets::finish_launched() {
  for (Bucket& bucket : std::exchange(launched_, {})) {
    internal::finish(bucket.pending);
    for (const Member& member : bucket.members) {
      DistTensor grad = make_tensor(member.reduced, member.grad.local());
      if (bucket.route == Route::kToShards && partial_axes(*member.reduced) != 0) {
        add(*member.leaf, std::move(grad));  // for the other axes
      } else {
        deliver(*member.leaf, std::move(grad));
      }
    }
  }
}

// Every expected leaf is delivered in the end, which launches the flat buckets.
void GradientBuckets::finish() {
  const auto is_unfilled = [](const Bucket& bucket) { return bucket.route != Route::kToOwners; };
  do {
    for (auto open = std::ranges::find_if(open_, is_unfilled); open != open_.end();
         open = std::ranges::find_if(open_, is_unfilled)) {
      launch(open);
    }
    finish_launched();
  } while (!launched_.empty() || std::ranges::any_of(open_, is_unfilled));
}

}  // namespace meshgrad::internal
