#pragma once

#include "meshgrad/autograd/internal/saved_tensor.h"
#include "meshgrad/reshard/internal/shard_bundle.h"
#include "meshgrad/train/nn/internal/use_order.h"

namespace meshgrad::internal {

// Gathers a model's sharded parameters for use, one unit to a collective. On the CPU a large parameter has a collective
// of its own, which spares a copy. It holds only the unit in use and the one being prefetched. The tape does not keep a
// gathered parameter, but asks for it again. Every decision follows from the order of calls, which is the same on all
// ranks of a mesh.
class GatheredParameters final : public RefCounted {
 public:
  // Returns the parameter's index. A unit's parameters are added one after another. Those that are sharded along other
  // axes than the rest, as experts are, make a unit of their own.
  int add(const std::string& unit, const DistTensor& parameter, AxisSet axes, DType compute_dtype);

  // The parameter, replicated along its axes and in the compute dtype, on the tape.
  DistTensor use(int index);

 private:
  class Origin;

  struct Member {
    DistTensor parameter;
    int unit;
    int place;  // in the unit
  };
  struct Unit {
    std::string name;
    AxisSet axes;
    DType dtype;
    std::vector<DistTensor> parameters;
  };
  // One collective.
  struct Part {
    ShardBundle bundle;
    std::vector<int> places;
    DenseTensor buffer;
    Pending pending;
  };
  struct Gather {
    int unit = -1;
    std::uint64_t version = 0;
    std::vector<Part> parts;
    std::vector<DistTensor> wholes;
  };

  DistTensor whole(int index);
  bool holds(const Gather& gather, int unit) const;
  Gather start(int unit) const;
  static Part start_part(const Unit& unit, std::vector<int> places);
  void finish(Gather& gather) const;
  void change_to(int unit);

  std::vector<Member> members_;
  std::vector<Unit> units_;
  Gather current_;
  Gather next_;
  UseOrder order_;
  std::uint64_t version_ = 0;  // of all the parameters, when the current unit was gathered
};

}  // namespace meshgrad::internal
