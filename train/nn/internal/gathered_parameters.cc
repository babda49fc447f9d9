#include "meshgrad/train/nn/internal/gathered_parameters.h"

#include "meshgrad/autograd/internal/node.h"
#include "meshgrad/autograd/scopes.h"
#include "meshgrad/eager/ops/unary.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/call_log.h"
#include "meshgrad/runtime/internal/log.h"

namespace meshgrad::internal {
namespace {

// The gradient goes on as it arrived, so that the leaf's bucket scatters it in the parameter's own dtype.
class GatherNode final : public Node {
 public:
  GatherNode() { takes_any_layout = true; }
  std::string_view name() const override { return "gather_parameter"; }
  TensorList backward(std::span<DistTensor> grads, std::span<const bool> /*wanted*/) override {
    return {cast(grads[0], edges[0].node->grad_specs[0]->dtype())};
  }
};

SpecRef in_dtype(const Spec& spec, DType dtype, int whole_along = -1) {
  Placements placements = spec.placements();
  if (whole_along >= 0) placements[whole_along] = Replicate();
  return make_spec(spec.shape(), dtype, spec.device(), spec.mesh(), std::move(placements));
}

// Changes whenever any of them is written to or moved.
std::uint64_t version_of(const std::vector<DistTensor>& parameters) {
  std::uint64_t total = 0;
  for (const DistTensor& parameter : parameters) total += 2 * storage_of(parameter.local()).version;
  return total + static_cast<std::uint64_t>(parameters[0].device());
}

}  // namespace

class GatheredParameters::Origin final : public SavedTensorStore {
 public:
  Origin(GatheredParameters& owner, int index) : owner_(&owner), index_(index) {}

  int put(const DistTensor& /*tensor*/) override {
    owner_->units_[owner_->members_[index_].unit].saved = true;
    return 0;
  }
  DistTensor get(int /*ticket*/) override { return owner_->whole(index_); }
  void drop(int /*ticket*/) override {}

 private:
  Ref<GatheredParameters> owner_;
  int index_;
};

int GatheredParameters::add(const std::string& unit, const DistTensor& parameter, int axis, DType compute_dtype) {
  if (units_.empty() || units_.back().name != unit || units_.back().parameters[0].mesh() != parameter.mesh()) {
    units_.push_back({unit, axis, compute_dtype});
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
      specs_only ? empty_tensor(in_dtype(parameter.spec(), unit.dtype, unit.axis)) : detached(whole(index));
  impl_of(result).origin = Ref<SavedTensorStore>(new Origin(*this, index));
  if (is_grad_enabled() && parameter.requires_grad()) {
    const Ref<Node> node(new GatherNode);
    node->add_input(parameter);
    node->add_output(result, spec_of(result));
  }
  return result;
}

bool GatheredParameters::holds(const Gather& gather, int unit) const {
  return gather.unit == unit && gather.version == version_of(units_[unit].parameters);
}

DistTensor GatheredParameters::whole(int index) {
  const int unit = members_[index].unit;
  // Going from the last unit back to an early one is a tied head, after which forward ends.
  const bool wraps = !modes.in_backward && current_.unit == std::ssize(units_) - 1 && unit < current_.unit;
  if (!holds(current_, unit)) {
    current_ = {};
    if (!holds(next_, unit)) {
      internal::finish(next_.pending);
      next_ = start(unit);
    }
    current_ = std::exchange(next_, {});
    finish(current_);
  }
  if (const int following = successor(unit); next_.unit < 0 && following >= 0 && !wraps) next_ = start(following);
  if (next_.pending) next_.pending->progress();
  return current_.wholes[members_[index].place];
}

int GatheredParameters::successor(int unit) const {
  const int following = modes.in_backward ? unit - 1 : unit + 1;
  if (following < 0 || following == std::ssize(units_)) return -1;
  const bool same_mesh = units_[following].parameters[0].mesh() == units_[unit].parameters[0].mesh();
  return same_mesh && (!modes.in_backward || units_[following].saved) ? following : -1;
}

GatheredParameters::Gather GatheredParameters::start(int index) const {
  const Unit& unit = units_[index];
  Gather gather{index, version_of(unit.parameters)};
  if (!unit.parameters[0].mesh().contains_this_rank()) return gather;
  std::vector<SpecRef> sharded;
  sharded.reserve(unit.parameters.size());
  for (const DistTensor& parameter : unit.parameters) sharded.push_back(in_dtype(parameter.spec(), unit.dtype));
  const ShardBundle& bundle = gather.bundle.emplace(std::move(sharded), unit.axis);
  gather.buffer = bundle.allocate_all();
  const DenseTensor own = bundle.own_part(gather.buffer);
  for (std::size_t i = 0; i < unit.parameters.size(); ++i)
    kernels::cast(unit.parameters[i].local(), bundle.shard_in(own, i));
  MESHGRAD_VLOG(2, "gathering the parameters of ", unit.name, ", ", gather.buffer.nbytes(), " bytes");
  const CauseScope cause("parameters of", "a sharded module");
  gather.pending = bundle.group().all_gather(own, gather.buffer, bundle.counts(), Mode::kAsync);
  return gather;
}

void GatheredParameters::finish(Gather& gather) const {
  const Unit& unit = units_[gather.unit];
  for (const DistTensor& parameter : unit.parameters) {
    gather.wholes.push_back(empty_tensor(in_dtype(parameter.spec(), unit.dtype, unit.axis)));
    // A copy that the tape asks for after an update must count as changed.
    storage_of(gather.wholes.back().local()).version = storage_of(parameter.local()).version;
  }
  internal::finish(gather.pending);
  if (gather.bundle) gather.bundle->join(gather.buffer, gather.wholes);
  gather.buffer = {};
}

}  // namespace meshgrad::internal
