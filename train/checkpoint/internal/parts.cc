#include "meshgrad/train/checkpoint/internal/parts.h"

#include <algorithm>

#include "meshgrad/eager/creation.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/dims.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/runtime.h"
#include "meshgrad/train/optim/internal/optimizer_state.h"

namespace meshgrad::internal {
namespace {

constexpr std::int64_t kLargestBlock = 64 << 20;

// Replicas take turns, tensor by tensor, so that all ranks write. Along `sliced_axis` they hold different elements.
bool has_turn(const Spec& spec, int sliced_axis, std::size_t turn) {
  const Mesh& mesh = spec.mesh();
  if (!mesh.contains_this_rank()) return false;
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    if (axis == sliced_axis || !spec.placements()[axis].is_replicate()) continue;
    const int copies = mesh.axes()[axis].size;
    if (static_cast<int>(turn % copies) != mesh.coordinate()[axis]) return false;
    turn /= copies;
  }
  return true;
}

Part scalar_part(std::string name, const DenseTensor& value, bool writes) {
  return {std::move(name), value.dtype(), {}, {}, 0, value, writes};
}

NamedTensors tensors_of(const TrainingState& state) {
  NamedTensors listed = state.tensors;
  for (const optim::Optimizer* optimizer : state.optimizers) {
    if (optimizer == nullptr) fail("an optimizer is null");
    for (const OptimizerState::Entry& entry : state_of(*optimizer).entries) listed.push_back(entry.parameter);
  }
  NamedTensors tensors;
  std::map<std::string, const TensorImpl*> seen;
  for (const auto& [name, tensor] : listed) {
    if (!tensor.defined()) fail("the tensor ", name, " is undefined");
    if (name.starts_with(kOptimizerPrefix))
      fail("the name ", name, " is reserved, as it starts with ", kOptimizerPrefix);
    if (std::ranges::any_of(tensor.placements(), &Placement::is_partial)) fail(name, " is Partial; reshard it first");
    if (tensor.mesh() == Mesh::local() && world_size() > 1)
      fail(name, " is on Mesh::local(), so it has no one value; put it on a mesh with from_local");
    const auto [earlier, added] = seen.emplace(name, &impl_of(tensor));
    if (earlier->second != &impl_of(tensor)) fail("two tensors are named ", name);
    if (added) tensors.push_back({name, tensor});
  }
  return tensors;
}

// The next step would do this for a parameter that has been assigned to since the last.
void refresh_master(const OptimizerState::Entry& entry) {
  const DenseTensor& values = entry.parameter.tensor.local();
  if (!entry.master.defined() || entry.version == storage_of(values).version) return;
  kernels::cast(values.view({entry.owned.size}, entry.owned.first), entry.master);
}

void add_optimizer(std::vector<Part>& parts, const std::string& prefix, OptimizerState& state) {
  for (std::size_t i = 0; i < state.entries.size(); ++i) {
    const OptimizerState::Entry& entry = state.entries[i];
    const Spec& spec = *entry.spec;
    const bool writes = has_turn(spec, entry.shard_axis, i);
    const auto add = [&](const char* role, const DenseTensor& values) {
      if (!values.defined()) return;
      parts.push_back({prefix + role + entry.parameter.name, values.dtype(), spec.shape(), spec.local_box(),
                       entry.owned.first, values, writes});
    };
    refresh_master(entry);
    add("master/", entry.master);
    add("first_moment/", entry.first);
    add("second_moment/", entry.second);
    if (spec.shape().numel() == 0) continue;
    const bool owns_first_element =
        entry.owned.size > 0 && entry.owned.first == 0 && spec.local_box().offset == Shape::filled(spec.ndim(), 0);
    parts.push_back(scalar_part(prefix + "steps/" + entry.parameter.name, entry.steps, writes && owns_first_element));
  }
  const bool writes = world_rank() == 0;
  parts.push_back(scalar_part(prefix + "lr_factor", borrow(&state.lr_factor, 1, {}, DType::kFloat64), writes));
  if (!state.scales_loss()) return;
  parts.push_back(scalar_part(prefix + "loss_scale/value", state.loss_scale.local(), writes));
  parts.push_back(scalar_part(prefix + "loss_scale/good_steps", state.good_steps().local(), writes));
}

// The largest box within `shard` that starts at its element `first` and is a run of at most `most` elements.
Box leading_box(const Box& shard, std::int64_t first, std::int64_t most) {
  const Shape strides = contiguous_strides(shard.size);
  Box box = shard;
  for (int dim = 0; dim < strides.ndim(); ++dim) {
    const std::int64_t index = first / strides[dim];
    first %= strides[dim];
    const bool whole_rows = first == 0 && strides[dim] <= most;
    box.offset[dim] += index;
    box.size[dim] = whole_rows ? std::min(most / strides[dim], shard.size[dim] - index) : 1;
    if (whole_rows) break;
  }
  return box;
}

}  // namespace

std::vector<Part> parts_of(const TrainingState& state) {
  std::vector<Part> parts;
  for (const auto& [name, tensor] : tensors_of(state)) {
    parts.push_back({name, tensor.dtype(), tensor.shape(), tensor.spec().local_box(), 0, tensor.local(),
                     has_turn(tensor.spec(), -1, parts.size())});
  }
  for (std::size_t i = 0; i < state.optimizers.size(); ++i)
    add_optimizer(parts, text(kOptimizerPrefix, i, '/'), state_of(*state.optimizers[i]));
  return parts;
}

bool is_optional(const std::string& name) {
  if (!name.starts_with(kOptimizerPrefix)) return false;
  return name.substr(name.find('/', kOptimizerPrefix.size()) + 1).starts_with("loss_scale/");
}

void mark_loaded(const TrainingState& state) {
  for (const NamedTensor& named : tensors_of(state)) ++storage_of(named.tensor.local()).version;
  for (const optim::Optimizer* optimizer : state.optimizers) {
    // Or the next step would round the loaded masters to the parameters.
    for (OptimizerState::Entry& entry : state_of(*optimizer).entries)
      entry.version = storage_of(entry.parameter.tensor.local()).version;
  }
}

std::vector<Block> blocks_of(const Part& part) {
  std::vector<Block> blocks;
  for (std::int64_t done = 0; done < part.values.numel();) {
    const std::int64_t most = std::min(part.values.numel() - done, kLargestBlock / element_size(part.dtype));
    const Box box = leading_box(part.shard, part.first + done, most);
    blocks.push_back({box, part.values.view(box.size, done)});
    done += box.size.numel();
  }
  return blocks;
}

}  // namespace meshgrad::internal
