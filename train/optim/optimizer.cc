#include "meshgrad/train/optim/optimizer.h"

#include <cmath>
#include <set>

#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/runtime/internal/dry_job.h"
#include "meshgrad/train/optim/internal/optimizer_state.h"

namespace meshgrad::optim {

using internal::fail;
using Kind = internal::UpdateRule::Kind;

Optimizer::Optimizer(const std::vector<ParameterGroup>& groups, const internal::UpdateRule& rule,
                     const StepOptions& options)
    : state_(std::make_unique<internal::OptimizerState>(groups, rule, options)) {}

Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::step() { state_->step(); }

void Optimizer::zero_grad() {
  for (const internal::OptimizerState::Entry& entry : state_->entries) set_grad(entry.parameter.tensor, {});
}

void Optimizer::set_lr_factor(double factor) {
  if (!std::isfinite(factor) || factor < 0) fail("set_lr_factor: the factor must not be negative, but it is ", factor);
  state_->lr_factor = factor;
}

DistTensor Optimizer::scale(const DistTensor& loss) const {
  if (!state_->scales_loss()) return loss;
  const internal::SpecRef spec = internal::make_spec({}, DType::kFloat64, state_->loss_scale.device(), loss.mesh(), {});
  const DistTensor scale = internal::make_tensor(spec, state_->loss_scale.local().view(spec->local_box().size));
  const DType wide = internal::accumulation_dtype(loss.dtype());
  return cast(loss, wide) * cast(scale, wide);
}

DistTensor Optimizer::grad_norm() const {
  if (!state_->grad_norm.defined()) fail("grad_norm: no step has taken it; set max_grad_norm, which may be infinite");
  return state_->grad_norm;
}

DistTensor Optimizer::loss_scale() const { return state_->loss_scale; }

SGD::SGD(const std::vector<ParameterGroup>& groups, const SGDOptions& o)
    : Optimizer(groups, {Kind::kSgd, "SGD", o.lr, o.weight_decay, o.momentum, 0, 0}, o.step) {}

AdamW::AdamW(const std::vector<ParameterGroup>& groups, const AdamWOptions& o)
    : Optimizer(groups, {Kind::kAdamW, "AdamW", o.lr, o.weight_decay, o.beta1, o.beta2, o.eps}, o.step) {}

DistributedFusedLamb::DistributedFusedLamb(const std::vector<ParameterGroup>& groups, const LambOptions& o)
    : Optimizer(groups, {Kind::kLamb, "DistributedFusedLamb", o.lr, o.weight_decay, o.beta1, o.beta2, o.eps}, o.step) {}

DistTensor clip_grad_norm(const NamedTensors& parameters, double max_norm) {
  if (std::isnan(max_norm) || max_norm < 0) fail("clip_grad_norm: max_norm must not be negative, but it is ", max_norm);
  const internal::Scoped<internal::Modes> plain(internal::modes, {.grad = false});
  std::vector<internal::Leaf*> leaves;
  std::vector<internal::JobSums::Part> parts;
  std::set<const internal::TensorImpl*> seen;
  for (const auto& [name, tensor] : parameters) {
    if (!tensor.is_leaf()) fail("clip_grad_norm: ", name, " is the result of an op, not a leaf");
    if (!seen.insert(&impl_of(tensor)).second) continue;
    leaves.push_back(internal::leaf_node(tensor));
    parts.push_back({internal::without_partial(tensor.spec())});
  }
  internal::reduce_deferred(leaves);
  std::vector<DenseTensor> grads;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const DistTensor grad = leaves[i] != nullptr ? leaves[i]->read() : DistTensor();
    grads.push_back(grad.defined() ? grad.local()
                                   : internal::empty_buffer({0}, DType::kFloat32, parts[i].spec->device()));
    ++storage_of(grads.back()).version;
  }
  DistTensor norm = internal::JobSums(parts).norm(grads);
  kernels::scale_all(grads, internal::clip_factor(norm, max_norm).local());
  return norm;
}

}  // namespace meshgrad::optim
