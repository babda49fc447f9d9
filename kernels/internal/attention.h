// Scaled dot-product attention, for floats. The whole score matrix is never stored.
#pragma once

#include "meshgrad/kernels/internal/random.h"

namespace meshgrad::kernels {

// [batch, positions, heads, size], or one part of a packed [batch, positions, heads, parts, size].
struct Heads {
  DenseTensor tensor;
  int part = 0;

  std::int64_t batch() const { return tensor.shape()[0]; }
  std::int64_t positions() const { return tensor.shape()[1]; }
  std::int64_t heads() const { return tensor.shape()[2]; }
  std::int64_t size() const { return tensor.shape().back(); }
  // In elements.
  std::int64_t first() const { return part * size(); }
  std::int64_t head_stride() const { return tensor.shape().numel(3, tensor.ndim()); }
  std::int64_t position_stride() const { return heads() * head_stride(); }
  std::int64_t batch_stride() const { return positions() * position_stride(); }

  void show_tensors(DeviceCheck& check) const { check(tensor); }
};

// dropout(softmax(scale q k^T + mask)) v. Query head h reads key head h / (q.heads() / k.heads()). The size of v may
// differ from that of q and k. A query with no key to see gives zeros, a log-sum-exp of -infinity and no gradient.
struct Attention {
  Heads q;
  Heads k;
  Heads v;
  // Optional, of q's dtype: [batch, heads, queries, keys], where any size may be 1. It may hold -infinity.
  DenseTensor mask;
  double scale = 1;
  // Query i sees keys up to i + query_offset, which may be negative.
  bool causal = false;
  std::int64_t query_offset = 0;
  // As the dropout kernel would apply it to probabilities laid out [batch, heads, queries, keys].
  double dropout = 0;
  Draw draw;

  void show_tensors(DeviceCheck& check) const { check(q, k, v, mask); }
};

// (attention, out, lse): out is [batch, queries, heads, v's size], and the wide lse is [batch, heads, queries].
inline constinit Kernel<const Attention&, Out, Out> attention{"attention"};

// (attention, g, out, lse, dq, dk, dv): the gradients are shaped like q, k and v, and may be parts of one tensor.
inline constinit Kernel<const Attention&, In, In, In, const Heads&, const Heads&, const Heads&> attention_grad{
    "attention_grad"};

// (x, base, first_position, inverse, out): x is [batch, positions, heads, size]. Elements i and i + size / 2 turn
// together by (first_position + position) * base^(-2i / size), or back by it. Angles are computed in float64.
inline constinit Kernel<In, double, std::int64_t, bool, Out> rope{"rope"};

}  // namespace meshgrad::kernels
