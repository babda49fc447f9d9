#include "meshgrad/eager/internal/fresh_tensor.h"
#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/kernels/internal/elementwise.h"

namespace meshgrad {
namespace {

using internal::constant;
using internal::fail;
using kernels::Compare;

constexpr std::string_view kNames[] = {"eq", "ne", "lt", "le", "gt", "ge"};

template <Compare kOp>
struct CompareOp {
  static constexpr std::string_view kName = kNames[static_cast<int>(kOp)];

  static Rule rule(Specs in) { return Rule::pointwise(in, DType::kBool); }
  void run(const Launch& launch) const { kernels::compare(kOp, launch.in(0), launch.in(1), launch.out(0)); }
};

struct WhereOp {
  static constexpr std::string_view kName = "where";
  static constexpr OpTraits kTraits{.saved_inputs = 1, .saved_outputs = 0};

  static Rule rule(Specs in) {
    if (in[0].dtype() != DType::kBool) fail("the condition must be bool");
    return Rule::pointwise(in, in[1].dtype()).linear_in({1, 2});
  }
  void run(const Launch& launch) const { kernels::where(launch.in(0), launch.in(1), launch.in(2), launch.out(0)); }
  Grads grad(const GradContext& ctx) const {
    Grads grads(3);
    if (ctx.needs_grad(1)) grads[1] = internal::sum_to(where(ctx.input(0), ctx.grad(0), 0), ctx.input_spec(1).shape());
    if (ctx.needs_grad(2)) grads[2] = internal::sum_to(where(ctx.input(0), 0, ctx.grad(0)), ctx.input_spec(2).shape());
    return grads;
  }
};

template <Compare kOp>
DistTensor compare(const DistTensor& a, const DistTensor& b) {
  const DType dtype = internal::result_type(a, b);
  return apply(CompareOp<kOp>{}, cast(a, dtype), cast(b, dtype));
}

template <Compare kOp>
DistTensor compare(const DistTensor& a, Scalar b) {
  const DType common = internal::result_type(a, b);
  // A narrower integer type might not hold the scalar.
  const DType dtype = is_floating_point(common) ? common : DType::kInt64;
  return apply(CompareOp<kOp>{}, cast(a, dtype), constant(b, dtype, a));
}

// How far above the main diagonal each element of the last two dims lies.
DistTensor diagonals_of(const char* op, const DistTensor& x) {
  if (x.ndim() < 2) fail(op, ": it needs at least 2 dims, but got ", x);
  return internal::indices_along(x, x.ndim() - 1) - internal::indices_along(x, x.ndim() - 2);
}

}  // namespace

DistTensor eq(const DistTensor& a, const DistTensor& b) { return compare<Compare::kEq>(a, b); }
DistTensor eq(const DistTensor& a, Scalar b) { return compare<Compare::kEq>(a, b); }
DistTensor ne(const DistTensor& a, const DistTensor& b) { return compare<Compare::kNe>(a, b); }
DistTensor ne(const DistTensor& a, Scalar b) { return compare<Compare::kNe>(a, b); }
DistTensor lt(const DistTensor& a, const DistTensor& b) { return compare<Compare::kLt>(a, b); }
DistTensor lt(const DistTensor& a, Scalar b) { return compare<Compare::kLt>(a, b); }
DistTensor le(const DistTensor& a, const DistTensor& b) { return compare<Compare::kLe>(a, b); }
DistTensor le(const DistTensor& a, Scalar b) { return compare<Compare::kLe>(a, b); }
DistTensor gt(const DistTensor& a, const DistTensor& b) { return compare<Compare::kGt>(a, b); }
DistTensor gt(const DistTensor& a, Scalar b) { return compare<Compare::kGt>(a, b); }
DistTensor ge(const DistTensor& a, const DistTensor& b) { return compare<Compare::kGe>(a, b); }
DistTensor ge(const DistTensor& a, Scalar b) { return compare<Compare::kGe>(a, b); }

DistTensor logical_not(const DistTensor& x) { return x == 0; }
DistTensor logical_and(const DistTensor& a, const DistTensor& b) {
  return minimum(cast(a, DType::kBool), cast(b, DType::kBool));
}
DistTensor logical_or(const DistTensor& a, const DistTensor& b) {
  return maximum(cast(a, DType::kBool), cast(b, DType::kBool));
}

DistTensor where(const DistTensor& condition, const DistTensor& a, const DistTensor& b) {
  const DType dtype = internal::result_type(a, b);
  return apply(WhereOp{}, condition, cast(a, dtype), cast(b, dtype));
}

DistTensor where(const DistTensor& condition, const DistTensor& a, Scalar b) {
  return where(condition, a, constant(b, internal::result_type(a, b), a));
}

DistTensor where(const DistTensor& condition, Scalar a, const DistTensor& b) {
  return where(condition, constant(a, internal::result_type(b, a), b), b);
}

DistTensor masked_fill(const DistTensor& x, const DistTensor& mask, Scalar value) {
  DistTensor result = where(mask, constant(value, x.dtype(), x), x);
  if (result.shape() != x.shape()) fail("masked_fill: the mask ", mask, " does not broadcast to ", x);
  return result;
}

DistTensor tril(const DistTensor& x, std::int64_t diagonal) {
  return masked_fill(x, diagonals_of("tril", x) > diagonal, 0);
}
DistTensor triu(const DistTensor& x, std::int64_t diagonal) {
  return masked_fill(x, diagonals_of("triu", x) < diagonal, 0);
}

}  // namespace meshgrad
