#include "meshgrad/train/optim/internal/flat_group.h"

#include <algorithm>

#include "meshgrad/autograd/internal/buckets.h"
#include "meshgrad/autograd/internal/builtin_nodes.h"
#include "meshgrad/autograd/internal/modes.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/optimizer.h"
#include "meshgrad/runtime/internal/call_log.h"
#include "meshgrad/runtime/internal/dry_job.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::internal {
namespace {

std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

// Empty intervals too lie within `a`.
Interval overlap(Interval a, Interval b) {
  const std::int64_t first = std::clamp(b.first, a.first, a.first + a.size);
  return {first, std::clamp(b.first + b.size, first, a.first + a.size) - first};
}

DenseTensor zeroed(std::int64_t count, DType dtype, Device device) {
  DenseTensor buffer = empty_buffer({count}, dtype, device);
  kernels::fill(0, buffer);
  return buffer;
}

}  // namespace

class FlatGroup::Sink final : public GradientSink {
 public:
  Sink(Ref<FlatGroup> group, int member) : group_(std::move(group)), member_(member) {}

  AxisSet pending_axes() const override { return group_->axis_ < 0 ? 0 : axis_bit(group_->axis_); }
  void accumulate(DistTensor addend) override { group_->accumulate(member_, std::move(addend)); }
  DistTensor read() override { return group_->read(member_); }
  void clear() override { group_->clear(member_); }

 private:
  Ref<FlatGroup> group_;
  int member_;
};

FlatGroup::FlatGroup(std::span<const DistTensor> parameters, int axis, std::int64_t alignment) : axis_(axis) {
  const Spec& first = parameters[0].spec();
  const std::int64_t step = std::max<std::int64_t>(1, alignment / element_size(first.dtype()));
  const int ranks = axis < 0 ? 1 : first.mesh().axes()[axis].size;
  if (axis >= 0 && first.mesh().contains_this_rank()) group_ = data_of(first.mesh()).axis_groups[axis];
  std::int64_t size = 0;
  std::int64_t bucket_bytes = 0;
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (i == 0 || bucket_bytes >= bucket_settings().bytes) {
      buckets_.push_back({i, i});
      bucket_bytes = 0;
    }
    ++buckets_.back().end;
    bucket_bytes += largest_shard(parameters[i].spec()) * element_size(first.dtype());
    members_.push_back({spec_of(parameters[i]), size, static_cast<int>(buckets_.size()) - 1});
    size += round_up(parameters[i].local().numel(), step);
  }
  size = round_up(size, step * ranks);
  values_ = zeroed(size, first.dtype(), first.device());
  MESHGRAD_VLOG(1, "flat group of ", members_.size(), " parameters: ", size, " elements of ", first.dtype(), " in ",
                buckets_.size(), " buckets, over ", ranks, " owners");
}

Ref<FlatGroup> FlatGroup::adopt(std::span<const DistTensor> parameters, int axis, std::int64_t alignment) {
  Ref<FlatGroup> group(new FlatGroup(parameters, axis, alignment));
  for (int i = 0; i < std::ssize(parameters); ++i) {
    const DenseTensor place = group->view(group->values_, group->members_[i]);
    place.copy_from(parameters[i].local());
    // Versions only rise, so that a tensor saved from the old memory is not mistaken for a later state of the new.
    storage_of(place).version = std::max(storage_of(place).version, storage_of(parameters[i].local()).version);
    impl_of(parameters[i]).local = place;
  }
  const DenseTensor& values = group->values_;
  group->grads_ = zeroed(values.numel(), values.dtype(), values.device());
  if (group->group_ != nullptr) {
    group->owned_grads_ = empty_buffer({group->slice_of(0).size}, accumulation_dtype(values.dtype()), values.device());
  }
  for (int i = 0; i < std::ssize(parameters); ++i) {
    Leaf* leaf = leaf_node(parameters[i]);
    DistTensor earlier = leaf->read();
    leaf->sink = {};
    leaf->clear();
    leaf->sink = Ref<GradientSink>(new Sink(group, i));
    if (earlier.defined()) leaf->accumulate(std::move(earlier));
  }
  return group;
}

DenseTensor FlatGroup::view(const DenseTensor& buffer, const Member& member) const {
  return buffer.view(member.spec->local_box().size, member.start);
}

Interval FlatGroup::slice_of(int rank) const { return piece_of(size(), group_ != nullptr ? group_->size() : 1, rank); }

Interval FlatGroup::owned(int member) const {
  const Interval whole{start(member), members_[member].spec->local_box().size.numel()};
  const Interval part = overlap(whole, slice_of(group_ != nullptr ? group_->index() : 0));
  return {part.first - whole.first, part.size};
}

// The member's gradient is about to change, so what was sent of its bucket is out of date.
FlatGroup::Bucket& FlatGroup::unsend(Member& member) {
  Bucket& bucket = buckets_[member.bucket];
  finish(bucket.pending);
  bucket.sent = false;
  return bucket;
}

void FlatGroup::accumulate(int index, DistTensor addend) {
  Member& member = members_[index];
  Bucket& bucket = unsend(member);
  if (member.grad == Grad::kNone) {
    view(grads_, member).copy_from(addend.local());
    member.grad = partial_axes(addend.spec()) != 0 ? Grad::kPending : Grad::kWhole;
  } else {
    Placements placements = member.spec->placements();
    if (member.grad == Grad::kPending) placements[axis_] = Partial();
    addend = conform(detached(addend), *with_placements(*member.spec, placements), {"term of", "a sum of gradients"});
    if (element_size(grads_.dtype()) == 2 && !member.widened) {
      if (!sums_.defined()) sums_ = zeroed(size(), DType::kFloat32, grads_.device());
      kernels::cast(view(grads_, member), view(sums_, member));
      member.widened = true;
    }
    kernels::accumulate(addend.local(), view(member.widened ? sums_ : grads_, member));
  }
  if (last_sent_ != nullptr && last_sent_->pending) last_sent_->pending->progress();
  if (modes.defer_reduction || std::exchange(member.arrived, true)) return;
  if (++bucket.arrived == bucket.end - bucket.first) send(bucket);
}

DistTensor FlatGroup::read(int index) {
  Member& member = members_[index];
  if (member.grad == Grad::kNone) return {};
  finish(buckets_[member.bucket].pending);
  const DenseTensor sum = view(member.widened ? sums_ : grads_, member);
  const CauseScope cause("reading", "a gradient");
  if (member.grad == Grad::kPending && group_ != nullptr) group_->all_reduce(sum, sum, ReduceOp::kSum);
  if (member.widened) kernels::cast(sum, view(grads_, member));
  member.grad = Grad::kWhole;
  member.widened = false;
  return make_tensor(member.spec, view(grads_, member));
}

void FlatGroup::clear(int index) {
  Member& member = members_[index];
  unsend(member).arrived -= int{member.arrived};
  member = {member.spec, member.start, member.bucket};
}

void FlatGroup::send(Bucket& bucket) {
  const std::span<Member> members(members_.begin() + bucket.first, members_.begin() + bucket.end);
  for (Member& member : members) member.arrived = false;
  bucket.arrived = 0;
  bucket.sent = true;
  if (group_ == nullptr || std::ranges::count(members, Grad::kPending, &Member::grad) == 0) return;

  // Members with no pending sum travel along, and their part of the result is never read.
  const std::int64_t first = members.front().start;
  const Interval range{first, (bucket.end < std::ssize(members_) ? start(bucket.end) : size()) - first};
  DenseTensor sent = grads_.view({range.size}, first);
  if (sent.dtype() != owned_grads_.dtype()) {
    const DenseTensor narrow = std::exchange(sent, empty_buffer({range.size}, owned_grads_.dtype(), sent.device()));
    kernels::cast(narrow, sent);
    std::vector<kernels::StridedCopy> copies;
    for (const Member& member : members) {
      const Shape count{member.spec->local_box().size.numel()};
      if (member.widened) copies.push_back({count, {sums_, member.start, {1}}, {sent, member.start - first, {1}}});
    }
    kernels::copy_strided(copies);
  }
  std::vector<std::int64_t> counts(group_->size());
  for (int rank = 0; rank < group_->size(); ++rank) counts[rank] = overlap(slice_of(rank), range).size;
  const Interval slice = slice_of(group_->index());
  const Interval mine = overlap(slice, range);
  const CauseScope cause("bucket of", "gradients");
  bucket.pending = group_->reduce_scatter(sent, owned_grads_.view({mine.size}, mine.first - slice.first), counts,
                                          ReduceOp::kSum, Mode::kAsync);
  if (!bucket_settings().overlap) finish(bucket.pending);
  last_sent_ = &bucket;
}

void FlatGroup::reduce() {
  for (Bucket& bucket : buckets_) {
    if (!bucket.sent) send(bucket);
  }
  for (Bucket& bucket : buckets_) finish(bucket.pending);
}

DenseTensor FlatGroup::owned_grad(int index) const {
  const Member& member = members_[index];
  if (member.grad == Grad::kNone) return {};
  const Interval part = owned(index);
  if (member.grad == Grad::kWhole || part.size == 0) {
    return (member.widened ? sums_ : grads_).view({part.size}, member.start + part.first);
  }
  return owned_grads_.view({part.size}, member.start + part.first - slice_of(group_->index()).first);
}

void FlatGroup::share_values() {
  if (group_ == nullptr) return;
  const Interval slice = slice_of(group_->index());
  const CauseScope cause("parameters from", "an optimizer step");
  group_->all_gather(values_.view({slice.size}, slice.first), values_, std::vector(group_->size(), slice.size));
}

}  // namespace meshgrad::internal
