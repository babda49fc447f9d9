#pragma once

#include "meshgrad/dist_tensor/internal/make_tensor.h"
#include "meshgrad/runtime/internal/communicator.h"

namespace meshgrad::internal {

// The shards of several tensors along some mesh axes, laid out rank by rank so that one collective moves them all. The
// tensors share a mesh, a dtype and a device. These axes cut one dim of each, which no other axis does. A "whole" is a
// tensor that is not sharded along the axes. For members of the mesh only.
class ShardBundle {
 public:
  ShardBundle(std::vector<SpecRef> sharded, AxisSet axes);

  // Whether a tensor is better moved in a bundle of its own: it is large, on the CPU, where a copy costs more than a
  // call, and cut along its first dim. The answer is the same on every rank.
  static bool goes_alone(const Spec& sharded, AxisSet axes);
  // Whether this is such a bundle. Its layout is then that of the whole, which needs neither `split` nor `join`.
  bool is_like_whole() const { return specs_.size() == 1 && goes_alone(*specs_[0], axes_); }

  Communicator& group() const { return *group_; }
  // The elements of each rank's part.
  Counts counts() const { return counts_; }

  DenseTensor allocate_all() const;
  DenseTensor allocate_own() const;
  // This rank's part of `all`, and one tensor's shard in such a part.
  DenseTensor own_part(const DenseTensor& all) const;
  DenseTensor shard_in(const DenseTensor& own, std::size_t tensor) const;

  // Each is one kernel launch.
  void split(std::span<const DistTensor> wholes, const DenseTensor& all) const { copy(wholes, all, true); }
  void join(const DenseTensor& all, std::span<const DistTensor> wholes) const { copy(wholes, all, false); }

 private:
  struct Piece {
    Box box;
    std::int64_t first;
  };

  const Piece& piece(int rank, std::size_t tensor) const { return pieces_[rank * specs_.size() + tensor]; }
  void copy(std::span<const DistTensor> wholes, const DenseTensor& all, bool into_bundle) const;

  std::vector<SpecRef> specs_;
  AxisSet axes_;
  Communicator* group_;
  std::vector<Piece> pieces_;
  std::vector<std::int64_t> counts_;
  std::int64_t total_ = 0;
};

}  // namespace meshgrad::internal
