#include "meshgrad/train/nn/internal/gathered_parameters.h"

#include "meshgrad/dist_tensor/internal/shard_access.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/call_log.h"
#include "meshgrad/runtime/internal/log.h"
#include "meshgrad/train/nn/internal/compute_copy.h"

namespace meshgrad::internal {
namespace {

SpecRef in_dtype(const Spec& spec, DType dtype, AxisSet whole_along = 0) {
  Placements placements = spec.placements();
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if ((whole_along & axis_bit(axis)) != 0) placements[axis] = Replicate();
  }
  return make_spec(spec.shape(), dtype, spec.device(), spec.mesh(), std::move(placements));
}

// Changes whenever any of them is written to or moved.
std::uint64_t joint_version(const std::vector<DistTensor>& parameters) {
  std::uint64_t total = 0;
  for (const DistTensor& parameter : parameters) total += 2 * version_of(parameter);
  return total + static_cast<std::uint64_t>(parameters[0].device());
}

}  // namespace

class GatheredParameters::Origin final : public SavedTensorStore {
 public:
  Origin(GatheredParameters& owner, int index) : owner_(&owner), index_(index) {}

  int put(const DistTensor& /*tensor*/) override { return 0; }
  DistTensor get(int /*ticket*/) override { return owner_->whole(index_); }
  void drop(int /*ticket*/) override {}

 private:
  Ref<GatheredParameters> owner_;
  int index_;
};

int GatheredParameters::add(const std::string& unit, const DistTensor& parameter, AxisSet axes, DType compute_dtype) {
  if (units_.empty() || units_.back().name != unit || units_.back().axes != axes ||
      units_.back().parameters[0].mesh() != parameter.mesh()) {
    units_.push_back({unit, axes, compute_dtype});
  }
  members_.push_back(
      {parameter, static_cast<int>(units_.size()) - 1, static_cast<int>(units_.back().parameters.size())});
  units_.back().parameters.push_back(parameter);
  return static_cast<int>(members_.size()) - 1;
}

DistTensor GatheredParameters::use(int index) {
  const DistTensor& parameter = members_[index].parameter;
  const Unit& unit = units_[members_[index].unit];
  DistTensor result =
      specs_only ? empty_tensor(in_dtype(parameter.spec(), unit.dtype, unit.axes)) : detached(whole(index));
  impl_of(result).origin = Ref<SavedTensorStore>(new Origin(*this, index));
  record_copy(parameter, result);
  return result;
}

bool GatheredParameters::holds(const Gather& gather, int unit) const {
  return gather.unit == unit && gather.version == joint_version(units_[unit].parameters);
}

DistTensor GatheredParameters::whole(int index) {
  if (const int unit = members_[index].unit; !holds(current_, unit)) change_to(unit);
  for (const Part& part : next_.parts) {
    if (part.pending) part.pending->progress();
  }
  return current_.wholes[members_[index].place];
}

void GatheredParameters::change_to(int unit) {
  std::uint64_t version = 0;
  for (const Unit& each : units_) version += joint_version(each.parameters);
  if (std::exchange(version_, version) != version) order_.start_step();
  current_ = {};
  if (!holds(next_, unit)) {
    for (Part& part : next_.parts) internal::finish(part.pending);
    next_ = {};
    next_ = start(unit);
  }
  current_ = std::exchange(next_, {});
  const int following = order_.visit(unit);
  // The ranks of another mesh may be busy with something else, as the stages of a pipeline are.
  const bool prefetches = following >= 0 && units_[following].parameters[0].mesh() == units_[unit].parameters[0].mesh();
  finish(current_);
  if (prefetches) next_ = start(following);
}

GatheredParameters::Gather GatheredParameters::start(int index) const {
  const Unit& unit = units_[index];
  Gather gather{index, joint_version(unit.parameters)};
  if (!unit.parameters[0].mesh().contains_this_rank()) return gather;
  std::vector<int> small;
  for (int place = 0; place < std::ssize(unit.parameters); ++place) {
    if (ShardBundle::goes_alone(*in_dtype(unit.parameters[place].spec(), unit.dtype), unit.axes)) {
      gather.parts.push_back(start_part(unit, {place}));
    } else {
      small.push_back(place);
    }
  }
  if (!small.empty()) gather.parts.push_back(start_part(unit, std::move(small)));
  return gather;
}

GatheredParameters::Part GatheredParameters::start_part(const Unit& unit, std::vector<int> places) {
  std::vector<SpecRef> sharded;
  sharded.reserve(places.size());
  for (const int place : places) sharded.push_back(in_dtype(unit.parameters[place].spec(), unit.dtype));
  Part part{ShardBundle(std::move(sharded), unit.axes), std::move(places)};
  const ShardBundle& bundle = part.bundle;
  part.buffer = bundle.allocate_all();
  const DenseTensor own = bundle.own_part(part.buffer);
  std::vector<kernels::StridedCopy> copies;
  for (std::size_t i = 0; i < part.places.size(); ++i) {
    const DenseTensor shard = shard_in_dtype(unit.parameters[part.places[i]], unit.dtype);
    if (shard.numel() > 0) copies.push_back({{shard.numel()}, {shard, 0, {1}}, {bundle.shard_in(own, i), 0, {1}}});
  }
  kernels::copy_strided(copies);
  MESHGRAD_VLOG(2, "gathering the parameters of ", unit.name, ", ", part.buffer.nbytes(), " bytes");
  const CauseScope cause("parameters of", "a sharded module");
  part.pending = bundle.group().all_gather(own, part.buffer, bundle.counts(), Mode::kAsync);
  return part;
}

void GatheredParameters::finish(Gather& gather) const {
  const Unit& unit = units_[gather.unit];
  const auto whole_spec = [&](std::size_t place) {
    return in_dtype(unit.parameters[place].spec(), unit.dtype, unit.axes);
  };
  gather.wholes.resize(unit.parameters.size());
  for (Part& part : gather.parts) {
    internal::finish(part.pending);
    if (part.bundle.is_like_whole()) {
      const SpecRef spec = whole_spec(part.places[0]);
      gather.wholes[part.places[0]] = make_tensor(spec, part.buffer.view(spec->local_box().size));
      continue;
    }
    std::vector<DistTensor> wholes;
    wholes.reserve(part.places.size());
    for (const int place : part.places) wholes.push_back(gather.wholes[place] = empty_tensor(whole_spec(place)));
    part.bundle.join(part.buffer, wholes);
  }
  gather.parts.clear();
  for (std::size_t place = 0; place < unit.parameters.size(); ++place) {
    // A rank outside the mesh has no parts.
    if (!gather.wholes[place].defined()) gather.wholes[place] = empty_tensor(whole_spec(place));
    // A copy that the tape asks for after an update must count as changed.
    storage_of(gather.wholes[place].local()).version = version_of(unit.parameters[place]);
  }
}

}  // namespace meshgrad::internal
