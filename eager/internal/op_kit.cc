#include "meshgrad/eager/internal/op_kit.h"

#include <algorithm>

#include "meshgrad/autograd/internal/builtin_nodes.h"

namespace meshgrad::internal {
namespace {

DistTensor reshard_input(std::string_view op, const DistTensor& x, const Spec& to) {
  if (modes.strict && &x.spec() != &to) {
    fail(op, ": StrictLayouts forbids the implicit reshard of ", x, " to ", to.dist_attr(),
         "; call reshard on it first");
  }
  return conform(x, to, {kInputOf, op});
}

}  // namespace

DimSet dims_named(std::string_view op, const DistTensor& x, const Shape& dims) {
  const DimSet all = dim_bit(x.ndim()) - 1;
  DimSet named = dims.empty() ? all : 0;
  for (const std::int64_t dim : dims) {
    // As in PyTorch, a tensor with no dims may be reduced over dim 0 or -1.
    const DimSet bit = dim_bit(wrap_dim(dim, std::max(1, x.ndim()), op));
    if ((named & bit) != 0) fail(op, ": the dims ", dims, " name one twice");
    named |= bit;
  }
  return named & all;
}

Shape common_shape(std::string_view op, const Shape& a, const Shape& b) {
  const int ndim = std::max(a.ndim(), b.ndim());
  Shape common = Shape::filled(ndim - a.ndim(), 1).append(a);
  for (int dim = 0; dim < b.ndim(); ++dim) {
    std::int64_t& size = common[ndim - b.ndim() + dim];
    if (size != 1 && b[dim] != 1 && size != b[dim]) fail(op, ": the shapes ", a, " and ", b, " do not broadcast");
    if (size == 1) size = b[dim];
  }
  return common;
}

DistTensor placed_as(std::string_view op, const DistTensor& x, const Placements& placements) {
  bool moves = false;
  for (int axis = 0; axis < x.mesh().num_axes(); ++axis)
    moves |= x.placements()[axis] != placements[axis] && x.mesh().axes()[axis].size > 1;
  const Scoped<bool> strict(modes.strict, modes.strict && moves);
  return reshard_input(op, x, *with_placements(x.spec(), placements));
}

Shape wrap_permutation(const Shape& dims, int ndim, std::string_view op) {
  Shape order;
  DimSet seen = 0;
  for (const std::int64_t dim : dims) {
    order.push_back(wrap_dim(dim, ndim, op));
    seen |= dim_bit(static_cast<int>(order.back()));
  }
  if (dims.ndim() != ndim || seen != dim_bit(ndim) - 1) fail(op, ": ", dims, " must name each of ", ndim, " dims once");
  return order;
}

Shape inverse_permutation(const Shape& order) {
  Shape inverse = order;
  for (int dim = 0; dim < order.ndim(); ++dim) inverse[static_cast<int>(order[dim])] = dim;
  return inverse;
}

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const std::int64_t dim : order) result.push_back(values[static_cast<int>(dim)]);
  return result;
}

void require_float(Specs in, int first) {
  if (!is_floating_point(in[first].dtype())) fail("it needs floats, not ", in[first].dtype());
  for (int i = first + 1; i < in.size(); ++i) {
    if (in[i].dtype() != in[first].dtype()) {
      fail(
          "its inputs must have one dtype, but there are ", in[first].dtype(), " and ", in[i].dtype(), "; cast one",
          is_narrow(in[i].dtype()) && in[first].dtype() == DType::kFloat32
              ? ". A plan's compute_dtype casts only the parameters: unlike autocast, it leaves a model's inputs to you"
              : "");
    }
  }
}

void check_float(std::string_view op, const DistTensor& x) {
  if (!is_floating_point(x.dtype())) fail(op, ": it needs floats, but got ", x, "; cast it");
}

DistTensor root_of_squares(const DistTensor& squares) {
  const DistTensor zero = squares == 0;
  return masked_fill(sqrt(masked_fill(squares, zero, 1)), zero, 0);
}

DType result_type(const DistTensor& a, const DistTensor& b) {
  if ((a.ndim() == 0) == (b.ndim() == 0)) return promote_types(a.dtype(), b.dtype());
  const DType strong = a.ndim() == 0 ? b.dtype() : a.dtype();
  const DType weak = a.ndim() == 0 ? a.dtype() : b.dtype();
  return kind_of(weak) > kind_of(strong) ? weak : strong;
}

DType result_type(const DistTensor& a, Scalar b) {
  if (kind_of(b.dtype()) <= kind_of(a.dtype())) return a.dtype();
  return is_floating_point(b.dtype()) ? DType::kFloat32 : DType::kInt64;
}

// "Settled" means that no sum over ranks is still pending: {dp:S0, tp:P} becomes {dp:S0, tp:R} by one all-reduce, and
// a tensor with no Partial axis is returned as it is. For example, `var` reads x once for the mean and once to subtract
// it. Given a Partial x, each of those steps would reduce x for itself, so `var` settles it first.
DistTensor settled(std::string_view op, const DistTensor& x) {
  return reshard_input(op, x, *without_partial(x.spec()));
}

DistTensor with_whole_dim(std::string_view op, const DistTensor& x, int dim) {
  Placements placements = x.placements();
  std::ranges::replace(placements, Placement(Shard(dim)), Replicate());
  return reshard_input(op, x, *with_placements(x.spec(), std::move(placements)));
}

DistTensor as_ids(const DistTensor& ids, std::string_view label) {
  if (kind_of(ids.dtype()) != DTypeKind::kInteger) fail(label, " must be integers, but they are ", ids);
  return cast(ids, DType::kInt64);
}

}  // namespace meshgrad::internal
