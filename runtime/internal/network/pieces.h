// Cuts collectives into pieces, each of which travels through a tree of the group. All members cut a call alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "meshgrad/runtime/internal/network/group.h"
#include "meshgrad/runtime/internal/network/message_sizes.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

struct Piece {
  int root;  // the member that ends up with its reduction, or that has it at the start
  std::int64_t count;
  const std::byte* in;  // what this member contributes, if anything
  std::byte* out;       // where this member wants the result, if it does
};

// One call, as one member sees it.
struct Collective {
  std::uint64_t signature = 0;  // of all that the members' calls must have in common
  DType dtype = DType::kUInt8;
  // The dtype of unfinished reductions. For sums of 16-bit floats it is float32, so that they are rounded only once.
  DType partial_dtype = dtype;
  ReduceOp op = ReduceOp::kSum;
  bool reduces = false;  // each piece, on its way to its root
  bool spreads = false;  // each piece from its root to all members
  int fan_out = 1;       // for HostMap::route
  std::vector<Piece> pieces;
};

// The arguments are those of Transport.
Collective cut_all_reduce(const MpiGroup& group, const DenseTensor& in, const DenseTensor& out, ReduceOp op);
Collective cut_all_gather(const MpiGroup& group, const DenseTensor& in, const DenseTensor& out, Counts counts);
Collective cut_reduce_scatter(const MpiGroup& group, const DenseTensor& in, const DenseTensor& out, Counts counts,
                              ReduceOp op);
// It has no pieces, since an all-to-all's parts go straight to their owners. It shows that all members are making one.
Collective announce_all_to_all(DType dtype, std::int64_t largest);

// Makes one call of two that are alike but for their tensors.
void append(Collective& call, const Collective& next);

// How many more bytes this member sends because its unfinished sums are wider than their terms.
std::int64_t bytes_added_by_widening(const MpiGroup& group, const Collective& call);

}  // namespace meshgrad::internal
