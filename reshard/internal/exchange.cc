#include "meshgrad/reshard/internal/exchange.h"

#include <algorithm>

#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/dist_tensor/internal/make_tensor.h"
#include "meshgrad/reshard/internal/boxes.h"
#include "meshgrad/runtime/internal/communicator.h"

namespace meshgrad::internal {
namespace {

// Whether the rank at `sender` in the mesh of `from` is the one, among those with its shard, that serves a receiver. A
// receiver inside that mesh is served by a rank with its own replica and addend; others spread over the replicas.
bool serves(const Spec& from, int sender, const Mesh& receivers, int receiver) {
  const MeshData& mesh = data_of(from.mesh());
  const auto inside = std::ranges::find(mesh.ranks, receivers.ranks()[receiver]);
  const int twin = inside != mesh.ranks.end() ? static_cast<int>(inside - mesh.ranks.begin()) : receiver;
  const std::vector<int> wanted = mesh.coordinate_of(twin % from.mesh().size());
  const std::vector<int> offered = mesh.coordinate_of(sender);
  for (std::size_t axis = 0; axis < wanted.size(); ++axis) {
    if (!from.placements()[axis].is_shard() && wanted[axis] != offered[axis]) return false;
  }
  return true;
}

}  // namespace

Exchange::Exchange(const Spec& from, const Spec& to, const DenseTensor& shard, Mode mode)
    : to_(&to), result_(allocate_shard(to)) {
  const Held in{shard, from.local_box()};
  const Held out{result_, to.local_box()};
  const MeshData& senders = data_of(from.mesh());
  const MeshData& receivers = data_of(to.mesh());
  const bool one_mesh = &senders == &receivers;
  Communicator& group = one_mesh ? *senders.whole_group : Communicator::world();
  if (group.size() > 1) group.transport(to.device());  // made by all, though only some may have boxes to move

  std::vector<Transfer> sends;
  for (int i = 0; senders.index >= 0 && i < std::ssize(receivers.ranks); ++i) {
    const Box part = intersection(in.box, box_at(to, receivers.coordinate_of(i)));
    if (i == receivers.index || part.size.numel() == 0 || !serves(from, senders.index, to.mesh(), i)) continue;
    sends.push_back({one_mesh ? i : receivers.ranks[i], pack(in, {&part, 1})});
  }
  for (int i = 0; receivers.index >= 0 && i < std::ssize(senders.ranks); ++i) {
    const Box part = intersection(out.box, box_at(from, senders.coordinate_of(i)));
    if (i == senders.index || part.size.numel() == 0 || !serves(from, i, to.mesh(), receivers.index)) continue;
    receives_.push_back({one_mesh ? i : senders.ranks[i], landing_for(out, {&part, 1})});
    parts_.push_back(part);
  }
  pending_ = group.exchange(sends, receives_, mode);
  if (senders.index >= 0 && receivers.index >= 0) copy_overlap(in, out);
}

DenseTensor Exchange::finish() {
  internal::finish(pending_);
  for (std::size_t i = 0; i < parts_.size(); ++i)
    unpack(receives_[i].tensor, {result_, to_->local_box()}, {&parts_[i], 1});
  receives_.clear();
  parts_.clear();
  return std::move(result_);
}

}  // namespace meshgrad::internal
