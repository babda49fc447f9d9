#include "meshgrad/eager/random.h"

#include "meshgrad/eager/internal/fresh_tensor.h"
#include "meshgrad/eager/internal/generator.h"
#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/runtime/internal/dry_job.h"

namespace meshgrad {
namespace {

using internal::fail;

// A dry run draws from a copy, so that planning a run does not change its numbers.
RandomState& state() {
  static constinit RandomState real;
  static constinit RandomState copy;
  static constinit int copied_for = 0;
  if (!internal::is_dry()) return real;
  if (std::exchange(copied_for, internal::dry_runs_started) != internal::dry_runs_started) copy = real;
  return copy;
}

kernels::Draw draw_for(internal::DrawId draw, const Spec& spec) {
  return draw.at(spec.shape(), spec.local_box().offset);
}

// `kernel(draw, shard)` fills the shard.
template <class Kernel>
DistTensor random_tensor(const Shape& shape, const Mesh& mesh, const Placements& placements,
                         const TensorOptions& options, const Kernel& kernel) {
  const internal::DrawId key = internal::next_draw();
  return internal::fresh_tensor(shape, mesh, placements, options, [&](const Spec& spec, const DenseTensor& shard) {
    kernel(draw_for(key, spec), shard);
  });
}

struct DropoutOp {
  static constexpr std::string_view kName = "dropout";
  static constexpr OpTraits kTraits = internal::kCheapLinear;
  double p;
  internal::DrawId draw;

  static Rule rule(Specs in) {
    internal::require_float(in);
    return Rule::pointwise(in).linear_in({0});
  }
  void run(const Launch& launch) const {
    kernels::dropout(draw_for(draw, launch.in_spec(0)), p, launch.in(0), launch.out(0));
  }
  Grads grad(const GradContext& ctx) const { return {apply(*this, ctx.grad(0))}; }
};

}  // namespace

internal::DrawId internal::next_draw() { return {{state().seed, state().draws++}, state().first_row}; }

void internal::check_probability(std::string_view op, double p) {
  if (p >= 0 && p <= 1) return;
  fail(op, ": the dropout probability must be from 0 to 1, but it is ", p);
}

DistTensor internal::dropout_with(const DistTensor& x, double p, DrawId draw) { return apply(DropoutOp{p, draw}, x); }

void manual_seed(std::uint64_t seed) { state() = {seed, 0}; }
RandomState random_state() { return state(); }
void set_random_state(const RandomState& new_state) { state() = new_state; }

DistTensor rand(const Shape& shape, const Mesh& mesh, const Placements& placements, const TensorOptions& options) {
  if (!is_floating_point(options.dtype)) fail("rand: it makes floats, not ", options.dtype, "; use randint");
  return random_tensor(shape, mesh, placements, options, kernels::random_uniform);
}

DistTensor randn(const Shape& shape, const Mesh& mesh, const Placements& placements, const TensorOptions& options) {
  if (!is_floating_point(options.dtype)) fail("randn: it makes floats, not ", options.dtype);
  return random_tensor(shape, mesh, placements, options, [](const kernels::Draw& draw, kernels::Out shard) {
    kernels::random_normal(draw, 0, 1, shard);
  });
}

DistTensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Mesh& mesh,
                   const Placements& placements, Device device) {
  if (low >= high) fail("randint: there is no integer in [", low, ", ", high, ')');
  return random_tensor(
      shape, mesh, placements, {DType::kInt64, device},
      [&](const kernels::Draw& draw, kernels::Out shard) { kernels::random_integers(draw, low, high, shard); });
}

DistTensor dropout(const DistTensor& x, double p, bool training) {
  internal::check_probability("dropout", p);
  if (p == 0 || !training) return x;
  return p == 1 ? x * 0 : internal::dropout_with(x, p, internal::next_draw());
}

}  // namespace meshgrad
