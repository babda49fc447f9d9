#include "meshgrad/train/optim/internal/optimizer_state.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/runtime/internal/dry_job.h"
#include "meshgrad/runtime/internal/trace_span.h"
#include "meshgrad/runtime/memory.h"

namespace meshgrad::internal {
namespace {

using Entry = OptimizerState::Entry;
using Kind = UpdateRule::Kind;

constexpr std::int64_t kLargestAlignment = 1 << 20;

void check_range(const UpdateRule& rule, const char* what, double value, double limit = INFINITY) {
  if (value >= 0 && value < limit) return;
  fail(rule.name, ": ", what, " must be at least 0 and below ", limit, ", but it is ", value);
}

void check_options(const UpdateRule& rule, const optim::StepOptions& options) {
  check_range(rule, rule.kind == Kind::kSgd ? "momentum" : "beta1", rule.beta1, 1);
  check_range(rule, "beta2", rule.beta2, 1);
  check_range(rule, "eps", rule.eps);
  if (options.alignment < 1 || options.alignment > kLargestAlignment ||
      !std::has_single_bit<std::uint64_t>(options.alignment)) {
    fail(rule.name, ": the alignment must be a power of two up to ", kLargestAlignment, ", but it is ",
         options.alignment);
  }
  if (const double limit = options.max_grad_norm.value_or(1); std::isnan(limit) || limit <= 0) {
    fail(rule.name, ": max_grad_norm must be positive, but it is ", limit);
  }
  if (const auto& scale = options.loss_scale;
      scale && (!std::isnormal(scale->initial) || scale->initial < 0 || scale->growth_interval < 0)) {
    fail(rule.name, ": the loss scale must be positive, and its growth interval must not be negative");
  }
}

void check_parameters(const UpdateRule& rule, const std::vector<Entry>& entries) {
  if (entries.empty()) fail(rule.name, ": it has no parameters");
  std::map<const TensorImpl*, std::string> tensors;
  std::map<std::string, int> names;
  for (const Entry& entry : entries) {
    const auto& [name, tensor] = entry.parameter;
    if (const auto [earlier, added] = tensors.emplace(&impl_of(tensor), name); !added) {
      fail(rule.name, ": a duplicate parameter: ", earlier->second, " and ", name, " are one tensor; list it once");
    }
    if (++names[name] > 1) fail(rule.name, ": a duplicate parameter name: ", name);
    if (!tensor.is_leaf() || !is_floating_point(tensor.dtype()) || partial_axes(tensor.spec()) != 0) {
      fail(rule.name, ": ", name, " must be a float leaf that is not Partial, but it is ", tensor);
    }
    if (tensor.device() != entries[0].spec->device()) {
      fail(rule.name, ": ", name, " is on ", tensor.device(), " but ", entries[0].parameter.name, " is not");
    }
    check_range(rule, "lr", entry.lr);
    check_range(rule, "weight_decay", entry.weight_decay);
  }
}

int shard_axis_for(const Spec& spec, const std::optional<std::string>& name) {
  const Mesh& mesh = spec.mesh();
  if (name ? !mesh.has_axis(*name) : mesh.num_axes() == 0) return -1;
  const int axis = name ? mesh.axis(*name) : 0;
  return mesh.axes()[axis].size > 1 && spec.placements()[axis].is_replicate() ? axis : -1;
}

DenseTensor owned_values(const Entry& entry) {
  return entry.parameter.tensor.local().view({entry.owned.size}, entry.owned.first);
}

DenseTensor zeroed(std::int64_t count, DType dtype, Device device) {
  return zeros({count}, Mesh::local(), {}, {dtype, device}).local();
}

}  // namespace

OptimizerState::OptimizerState(const std::vector<optim::ParameterGroup>& groups, const UpdateRule& rule,
                               const optim::StepOptions& options)
    : rule_(rule), options_(options) {
  for (const optim::ParameterGroup& group : groups) {
    for (const NamedTensor& parameter : group.parameters) {
      if (!parameter.tensor.defined()) fail(rule.name, ": the parameter ", parameter.name, " is undefined");
      entries.push_back({parameter, spec_of(parameter.tensor), group.lr.value_or(rule.lr),
                         group.weight_decay.value_or(rule.weight_decay)});
    }
  }
  check_options(rule, options);
  check_parameters(rule, entries);
  const std::string axis = options.shard_axis.value_or("");
  if (!axis.empty() &&
      std::ranges::none_of(entries, [&](const Entry& entry) { return entry.spec->mesh().has_axis(axis); })) {
    fail(rule.name, ": no parameter's mesh has the axis \"", axis, "\" to shard over");
  }
  if (!axis.empty() || rule.kind == Kind::kLamb) flatten();

  std::vector<JobSums::Part> parts;
  for (Entry& entry : entries) {
    allocate_state(entry);
    parts.push_back({entry.spec, entry.shard_axis});
  }
  sums_.emplace(parts);
  const Device device = entries[0].spec->device();
  idle_steps_ = zeroed(std::ssize(entries), DType::kFloat64, device);
  loss_scale =
      full({}, options.loss_scale ? options.loss_scale->initial : 1.0, Mesh::local(), {}, {DType::kFloat64, device});
  good_steps_ = zeros_like(loss_scale);
}

void OptimizerState::flatten() {
  std::vector<std::vector<Entry*>> kinds;
  for (Entry& entry : entries) {
    if (!entry.parameter.tensor.requires_grad()) continue;
    entry.shard_axis = shard_axis_for(*entry.spec, options_.shard_axis);
    const auto alike = std::ranges::find_if(kinds, [&](const std::vector<Entry*>& kind) {
      return kind[0]->spec->mesh() == entry.spec->mesh() && kind[0]->spec->dtype() == entry.spec->dtype() &&
             kind[0]->shard_axis == entry.shard_axis;
    });
    (alike != kinds.end() ? *alike : kinds.emplace_back()).push_back(&entry);
  }
  for (std::vector<Entry*>& kind : kinds) {
    std::ranges::stable_partition(kind, [](const Entry* entry) { return entry->weight_decay != 0; });
    std::vector<DistTensor> parameters(kind.size());
    std::ranges::transform(kind, parameters.begin(), [](const Entry* entry) { return entry->parameter.tensor; });
    flat_groups.push_back(FlatGroup::adopt(parameters, kind[0]->shard_axis, options_.alignment));
    for (int member = 0; member < std::ssize(kind); ++member) {
      kind[member]->group = flat_groups.back();
      kind[member]->member = member;
    }
    // The parameters' old memory will not be asked for again.
    empty_cache(parameters[0].device());
  }
}

void OptimizerState::allocate_state(Entry& entry) const {
  const DenseTensor& values = entry.parameter.tensor.local();
  entry.owned = entry.group ? entry.group->owned(entry.member) : Interval{0, values.numel()};
  const DType wide = accumulation_dtype(values.dtype());
  const auto fresh = [&] { return zeroed(entry.owned.size, wide, values.device()); };
  if (rule_.kind != Kind::kSgd || rule_.beta1 != 0) entry.first = fresh();
  if (rule_.kind != Kind::kSgd) entry.second = fresh();
  if (wide != values.dtype()) {
    entry.master = fresh();
    kernels::cast(owned_values(entry), entry.master);
  }
  entry.version = storage_of(values).version;
  entry.steps = zeroed(1, DType::kFloat64, values.device());
}

// One slot for each parameter on every rank, so that their sums line up across the job.
std::vector<kernels::UpdateSlot> OptimizerState::gather_slots() {
  std::vector<Leaf*> leaves;
  for (const Entry& entry : entries) {
    if (spec_of(entry.parameter.tensor) != entry.spec) {
      fail(rule_.name, ": ", entry.parameter.name,
           " has moved since the optimizer was made; make it after moving the model");
    }
    leaves.push_back(leaf_node(entry.parameter.tensor));
  }
  reduce_deferred(leaves);
  for (const Ref<FlatGroup>& group : flat_groups) group->reduce();

  std::vector<kernels::UpdateSlot> slots;
  for (int i = 0; i < std::ssize(entries); ++i) {
    const Entry& entry = entries[i];
    kernels::UpdateSlot slot{owned_values(entry), {},          entry.master,         entry.first,
                             entry.second,        entry.steps, entry.lr * lr_factor, entry.weight_decay};
    if (entry.master.defined() && entry.version != storage_of(slot.parameter).version)
      kernels::cast(slot.parameter, entry.master);
    if (entry.group) {
      if (!entry.group->holds(entry.parameter.tensor)) {
        fail(rule_.name, ": a newer optimizer has taken ", entry.parameter.name, " into its own buffers");
      }
      slot.grad = entry.group->owned_grad(entry.member);
    } else if (const DistTensor grad = leaves[i] != nullptr ? leaves[i]->read() : DistTensor(); grad.defined()) {
      slot.grad = grad.local();
    }
    if (!slot.grad.defined()) {
      for (DenseTensor* tensor : {&slot.parameter, &slot.master, &slot.first, &slot.second}) {
        if (tensor->defined()) *tensor = tensor->view({0});
      }
      slot.grad = slot.parameter;
      slot.steps = idle_steps_.view({1}, i);
    }
    slots.push_back(std::move(slot));
  }
  return slots;
}

// Returns what multiplies the gradients, which is NaN if the step is to be skipped.
DistTensor OptimizerState::take_norm(std::span<const kernels::UpdateSlot> slots) {
  std::vector<DenseTensor> grads(slots.size());
  std::ranges::transform(slots, grads.begin(), &kernels::UpdateSlot::grad);
  const DistTensor scaled_norm = sums_->norm(grads);
  grad_norm = options_.loss_scale ? scaled_norm / loss_scale : scaled_norm;
  const DistTensor finite = grad_norm < INFINITY;
  DistTensor factor = where(finite, clip_factor(grad_norm, options_.max_grad_norm.value_or(INFINITY)), NAN);
  if (!options_.loss_scale) return factor;
  factor = factor / loss_scale;
  if (options_.loss_scale->growth_interval > 0) adjust_loss_scale(finite);
  return factor;
}

void OptimizerState::adjust_loss_scale(const DistTensor& finite) {
  const DistTensor streak = where(finite, good_steps_ + 1, 0);
  const DistTensor grows = streak >= options_.loss_scale->growth_interval;
  loss_scale = clamp(where(finite, where(grows, loss_scale * 2, loss_scale), loss_scale / 2), 0x1p-24, 0x1p100);
  good_steps_ = masked_fill(streak, grows, 0);
}

void OptimizerState::step() {
  const Scoped<Modes> plain(modes, {.grad = false});
  const TraceSpan phase(SpanKind::kPhase, "optimizer step");
  const std::vector<kernels::UpdateSlot> slots = gather_slots();
  kernels::Update update{slots, rule_.beta1, rule_.beta2, rule_.eps};
  if (options_.max_grad_norm || options_.loss_scale || rule_.kind == Kind::kLamb)
    update.grad_scale = take_norm(slots).local();
  if (const TraceSpan span(SpanKind::kOp, rule_.name, idle_steps_.device()); rule_.kind == Kind::kLamb) {
    const DenseTensor norms = empty_buffer({std::ssize(slots), 2}, DType::kFloat64, idle_steps_.device());
    kernels::lamb_moments(update, norms);
    sums_->add_up(norms);
    kernels::lamb_apply(update, norms);
  } else {
    (rule_.kind == Kind::kSgd ? kernels::sgd : kernels::adamw)(update);
  }
  for (const Ref<FlatGroup>& group : flat_groups) group->share_values();
  for (const Entry& entry : entries) ++storage_of(entry.parameter.tensor.local()).version;
  for (Entry& entry : entries) entry.version = storage_of(entry.parameter.tensor.local()).version;
}

}  // namespace meshgrad::internal
