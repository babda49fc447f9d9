#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/eager/ops/attention.h"
#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad {
namespace {

struct RopeOp {
  static constexpr std::string_view kName = "rope";
  static constexpr OpTraits kTraits = internal::kSavesNothing;
  double base;
  std::int64_t first_position;
  bool inverse;

  static Rule rule(Specs in) {
    internal::require_float(in);
    if (in[0].ndim() != 4 || in[0].shape()[3] % 2 != 0)
      internal::fail("it needs [batch, positions, heads, size] with an even size");
    return Rule::pointwise(in).keep_whole(3).linear_in({0});
  }
  void run(const Launch& launch) const {
    kernels::rope(launch.in(0), base, first_position + launch.in_spec(0).local_box().offset[1], inverse, launch.out(0));
  }
  Grads grad(const GradContext& ctx) const { return {apply(RopeOp{base, first_position, !inverse}, ctx.grad(0))}; }
};

}  // namespace

DistTensor rope(const DistTensor& x, double base, std::int64_t first_position) {
  if (base <= 0) internal::fail("rope: the base must be positive, but it is ", base);
  return apply(RopeOp{base, first_position, false}, x);
}

}  // namespace meshgrad
