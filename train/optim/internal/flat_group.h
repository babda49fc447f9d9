#pragma once

#include "meshgrad/autograd/internal/leaf.h"
#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/runtime/internal/communicator.h"

namespace meshgrad::internal {

// Parameters of one mesh, dtype and device, and their gradients, as views of two flat buffers. Each rank along one axis
// owns an equal slice, which may cut through a parameter. Gradients are reduce-scattered to their owners in buckets
// while backward runs; the owners update their slices, and one all-gather shares the result.
class FlatGroup final : public RefCounted {
 public:
  // The parameters are replicated along `axis`, which is -1 for no sharding. They keep their values and gradients.
  static Ref<FlatGroup> adopt(std::span<const DistTensor> parameters, int axis, std::int64_t alignment);

  // In elements: the buffers' size, and where a member starts in them.
  std::int64_t size() const { return values_.numel(); }
  std::int64_t start(int member) const { return members_[member].start; }
  // Whether the parameter is still a view of this group.
  bool holds(const DistTensor& parameter) const { return &storage_of(parameter.local()) == &storage_of(values_); }
  // The part of a member's shard that this rank owns.
  Interval owned(int member) const;

  // Sends off the gradients that have not gone yet, and waits for all.
  void reduce();
  // The reduced gradient of the owned part, or an undefined tensor if the member has none.
  DenseTensor owned_grad(int member) const;
  void share_values();

 private:
  class Sink;

  enum class Grad : std::uint8_t { kNone, kPending, kWhole };
  struct Member {
    SpecRef spec;
    std::int64_t start;
    int bucket;
    Grad grad = Grad::kNone;
    bool widened = false;  // its gradient is in `sums_`
    bool arrived = false;  // since its bucket was last sent
  };
  struct Bucket {
    int first;
    int end;
    int arrived = 0;
    bool sent = false;
    Pending pending;
  };

  FlatGroup(std::span<const DistTensor> parameters, int axis, std::int64_t alignment);

  DenseTensor view(const DenseTensor& buffer, const Member& member) const;
  Interval slice_of(int rank) const;
  Bucket& unsend(Member& member);
  void accumulate(int member, DistTensor addend);
  DistTensor read(int member);
  void clear(int member);
  void send(Bucket& bucket);

  int axis_;
  Communicator* group_ = nullptr;  // null without sharding, and outside the mesh
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  Bucket* last_sent_ = nullptr;
  DenseTensor values_;
  DenseTensor grads_;
  DenseTensor sums_;         // float32, made when a 16-bit gradient is first added to another
  DenseTensor owned_grads_;  // wide
};

}  // namespace meshgrad::internal
