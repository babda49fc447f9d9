#include "meshgrad/eager/ops/attention.h"

#include <cmath>

#include "meshgrad/eager/internal/fresh_tensor.h"
#include "meshgrad/eager/internal/generator.h"
#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/eager/ops/matmul.h"
#include "meshgrad/kernels/internal/attention.h"
#include "meshgrad/kernels/internal/copy.h"

namespace meshgrad {
namespace {

using internal::fail;

enum Factor : std::uint8_t { kBatch, kQuery, kHead };
constexpr int kWhole = Rule::kWhole;

// Both ops take q, k and v, or the one packed tensor, then any mask.
struct Operands {
  bool packed;
  bool has_mask;

  int k() const { return packed ? 0 : 1; }
  int v() const { return packed ? 0 : 2; }
  int mask() const { return v() + 1; }
  int count() const { return mask() + int{has_mask}; }
};

// The shapes and factors of one call.
struct Geometry {
  Geometry(const Operands& operands, Specs in) {
    const Shape& q = in[0].shape();
    const Shape& k = in[operands.k()].shape();
    const Shape& v = in[operands.v()].shape();
    if (operands.packed ? q.ndim() != 5 || q[3] != 3 : q.ndim() != 4 || k.ndim() != 4 || v.ndim() != 4) {
      fail("it needs [batch, positions, heads, ", operands.packed ? "3, " : "", "size]");
    }
    if (q[0] != k[0] || q.back() != k.back() || k.slice(0, 3) != v.slice(0, 3)) {
      fail("q and k must agree in batch and size, and k and v in batch, positions and heads");
    }
    if (k[2] == 0 ? q[2] != 0 : q[2] % k[2] != 0)
      fail("the ", q[2], " query heads must be a multiple of the ", k[2], " key heads");
    scores = {q[0], q[2], q[1], k[1]};
    out = {q[0], q[1], q[2], v.back()};
    // A packed tensor's positions are keys too, and one key head that serves all is never split.
    const int query = operands.packed ? kWhole : kQuery;
    shares_one_head = k[2] == 1 && q[2] > 1;
    out_factors = {kBatch, query, kHead, kWhole};
    q_factors = operands.packed ? out_factors.append({kWhole}) : out_factors;
    kv_factors = operands.packed ? q_factors : Shape{kBatch, kWhole, shares_one_head ? kWhole : kHead, kWhole};
    lse_factors = {kBatch, kHead, query};
  }

  Rule with_operands(const Operands& operands, Specs in) const {
    Rule rule = Rule(in).input(operands.k(), kv_factors).input(operands.v(), kv_factors).input(0, q_factors);
    if (!operands.has_mask) return rule;
    const Shape& mask = in[operands.mask()].shape();
    Shape factors = lse_factors.append({kWhole});
    for (int dim = 0; dim < 4; ++dim) {
      if (mask[dim] != scores[dim] && mask[dim] != 1)
        fail("the mask must broadcast to [batch, heads, queries, keys], ", scores);
      if (mask[dim] != scores[dim]) factors[dim] = kWhole;
    }
    return rule.input(operands.mask(), factors);
  }

  Shape scores;
  Shape out;
  Shape q_factors;
  Shape kv_factors;
  Shape out_factors;
  Shape lse_factors;
  bool shares_one_head;
};

// What both ops know beyond their tensors.
struct Settings {
  Operands key;
  double scale;
  bool causal;
  std::int64_t query_offset;
  double dropout;
  internal::DrawId draw;

  int part(int index) const { return key.packed ? index : 0; }

  kernels::Attention for_kernel(const Launch& launch) const {
    const Shape& q = launch.in_spec(0).shape();
    const Shape& at = launch.in_spec(0).local_box().offset;
    return {.q = {launch.in(0), 0},
            .k = {launch.in(key.k()), part(1)},
            .v = {launch.in(key.v()), part(2)},
            .mask = key.has_mask ? launch.in(key.mask()) : DenseTensor(),
            .scale = scale,
            .causal = causal,
            .query_offset = query_offset + at[1],
            .dropout = dropout,
            .draw = draw.at({q[0], q[2], q[1], launch.in_spec(key.k()).shape()[1]}, {at[0], at[2], at[1], 0})};
  }
};

// Inputs: the operands, then the output's gradient, the output and the log-sum-exp. Outputs: the operands' gradients.
struct AttentionGradOp : Settings {
  static constexpr std::string_view kName = "attention_backward";

  static Rule rule(const Operands& key, Specs in) {
    const Geometry geometry(key, in);
    const int g = key.count();
    for (int i = 0; i < g + 2; ++i) {
      if (in[i].dtype() != in[0].dtype() || !is_floating_point(in[0].dtype())) fail("it needs floats of one dtype");
    }
    if (in[g].shape() != geometry.out || in[g + 1].shape() != geometry.out ||
        in[g + 2].shape() != geometry.scores.slice(0, 3) ||
        in[g + 2].dtype() != internal::accumulation_dtype(in[0].dtype())) {
      fail("the gradient, output and log-sum-exp must be like those of the forward call");
    }
    Rule rule = geometry.with_operands(key, in);
    rule.input(g, geometry.out_factors).input(g + 1, geometry.out_factors).input(g + 2, geometry.lse_factors);
    rule.output(in[0].dtype(), in[0].shape(), geometry.q_factors);
    for (int i = 1; i <= key.v(); ++i) {
      rule.output(in[i].dtype(), in[i].shape(), geometry.kv_factors).reduces(i, kQuery);
      if (geometry.shares_one_head) rule.reduces(i, kHead);
    }
    return rule;
  }
  void run(const Launch& launch) const {
    const int g = key.count();
    if (launch.in(g + 2).numel() == 0) {
      for (int i = 0; i < launch.num_outputs(); ++i) kernels::fill(0, launch.out(i));
      return;
    }
    kernels::attention_grad(for_kernel(launch), launch.in(g), launch.in(g + 1), launch.in(g + 2), {launch.out(0), 0},
                            {launch.out(key.k()), part(1)}, {launch.out(key.v()), part(2)});
  }
};

struct AttentionOp : Settings {
  static constexpr std::string_view kName = "attention";

  static Rule rule(const Operands& key, Specs in) {
    internal::require_float(in);
    const Geometry geometry(key, in);
    return geometry.with_operands(key, in)
        .output(in[0].dtype(), geometry.out, geometry.out_factors)
        .output(internal::accumulation_dtype(in[0].dtype()), geometry.scores.slice(0, 3), geometry.lse_factors);
  }
  void run(const Launch& launch) const {
    if (launch.out(1).numel() > 0) kernels::attention(for_kernel(launch), launch.out(0), launch.out(1));
  }
  Grads grad(const GradContext& ctx) const {
    if (ctx.has_grad(1) || (key.has_mask && ctx.needs_grad(key.mask()))) return ctx.composite_grads();
    TensorList inputs;
    for (int i = 0; i < key.count(); ++i) inputs.push_back(ctx.input(i));
    for (const DistTensor& result : {ctx.grad(0), ctx.output(0), ctx.output(1)}) inputs.push_back(result);
    return apply_all(AttentionGradOp{*this}, inputs);
  }
  TensorList composite(const TensorList& in) const {
    const DType wide = internal::accumulation_dtype(in[0].dtype());
    const std::int64_t heads = in[0].shape()[2];
    // As [batch, query heads, positions, size].
    const auto operand = [&](int index) {
      DistTensor x = transpose(cast(key.packed ? select(in[0], 3, index) : in[index], wide), 1, 2);
      const Shape& shape = x.shape();
      if (shape[1] == heads) return x;
      return flatten(expand(unsqueeze(x, 2), {shape[0], shape[1], heads / shape[1], shape[2], shape[3]}), 1, 2);
    };
    DistTensor scores = matmul(operand(0), transpose(operand(1), 2, 3)) * scale;
    if (key.has_mask) scores = scores + in[key.mask()];
    if (causal) {
      const DistTensor ahead = internal::indices_along(scores, 3) - internal::indices_along(scores, 2);
      scores = masked_fill(scores, ahead > query_offset, -INFINITY);
    }
    const DistTensor blind = logsumexp(detach(scores), 3, true) == -INFINITY;
    scores = masked_fill(scores, blind, 0);
    const DistTensor lse = logsumexp(scores, 3, true);
    DistTensor weights = masked_fill(exp(scores - lse), blind, 0);
    if (dropout > 0) weights = internal::dropout_with(weights, dropout, draw);
    return {cast(transpose(matmul(weights, operand(2)), 1, 2), in[0].dtype()),
            squeeze(masked_fill(lse, blind, -INFINITY), 3)};
  }
};

// Adds the mask, as four dims of addends, to the operands.
Settings prepare(TensorList& operands, const AttentionOptions& options) {
  const DistTensor q = operands[0];
  const Operands key{operands.size() == 1, options.mask.defined()};
  internal::check_probability("attention", options.dropout);
  if (options.dropout == 1) fail("attention: the dropout probability must be below 1");
  if (key.has_mask) {
    DistTensor mask = options.mask;
    if (mask.ndim() > 4 || (mask.dtype() != DType::kBool && !is_floating_point(mask.dtype()))) {
      fail("attention: the mask must be bools or floats with at most 4 dims, but it is ", mask);
    }
    if (mask.dtype() == DType::kBool) mask = where(mask, internal::constant(0, q.dtype(), mask), -INFINITY);
    operands.push_back(reshape(cast(mask, q.dtype()), Shape::filled(4 - mask.ndim(), 1).append(mask.shape())));
  }
  const double size = q.ndim() == 0 ? 1 : static_cast<double>(std::max<std::int64_t>(1, q.shape().back()));
  return {key,
          options.scale.value_or(1 / std::sqrt(size)),
          options.causal,
          options.query_offset,
          options.dropout,
          options.dropout > 0 ? internal::next_draw() : internal::DrawId()};
}

AttentionOutputs attend(TensorList operands, const AttentionOptions& options) {
  const AttentionOp op{prepare(operands, options)};
  const TensorList outputs = apply_all(op, operands);
  return {outputs[0], outputs[1]};
}

}  // namespace

DistTensor attention(const DistTensor& q, const DistTensor& k, const DistTensor& v, const AttentionOptions& options) {
  return attend({q, k, v}, options).out;
}

DistTensor packed_attention(const DistTensor& qkv, const AttentionOptions& options) {
  return attend({qkv}, options).out;
}

AttentionOutputs attention_with_lse(const DistTensor& q, const DistTensor& k, const DistTensor& v,
                                    const AttentionOptions& options) {
  return attend({q, k, v}, options);
}

AttentionGrads attention_backward(const DistTensor& grad, const DistTensor& q, const DistTensor& k, const DistTensor& v,
                                  const AttentionOutputs& forward, const AttentionOptions& options) {
  if (options.dropout != 0) fail("attention_backward: it cannot repeat a forward call's dropout; use backward");
  TensorList inputs{q, k, v};
  const AttentionGradOp op{prepare(inputs, options)};
  for (const DistTensor& result : {grad, forward.out, forward.lse}) inputs.push_back(result);
  const TensorList grads = apply_all(op, inputs);
  return {grads[0], grads[1], grads[2]};
}

}  // namespace meshgrad
