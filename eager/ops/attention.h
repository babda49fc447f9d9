// Scaled dot-product attention on [batch, positions, heads, size], which never stores the whole score matrix. It runs
// sharded by batch, by head or by query.
#pragma once

#include <optional>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

struct AttentionOptions {
  // Query i sees the keys up to i + query_offset. With a key-value cache, the offset is the number of earlier keys.
  bool causal = false;
  std::int64_t query_offset = 0;
  // Broadcasts to [batch, heads, queries, keys]. Floats are added to the scores; bools are true where a key may be
  // seen.
  DistTensor mask;
  std::optional<double> scale;  // 1 / sqrt(size) by default
  double dropout = 0;
};

// k and v may have fewer heads, each shared by a run of query heads. A query that sees no key gives zeros.
DistTensor attention(const DistTensor& q, const DistTensor& k, const DistTensor& v,
                     const AttentionOptions& options = {});

// The same for q, k and v side by side in [batch, positions, heads, 3, size], as one linear layer makes them.
DistTensor packed_attention(const DistTensor& qkv, const AttentionOptions& options = {});

struct AttentionOutputs {
  DistTensor out;
  DistTensor lse;  // [batch, heads, queries]: the log-sum-exp of each query's scores, in float32 for 16-bit inputs
};
AttentionOutputs attention_with_lse(const DistTensor& q, const DistTensor& k, const DistTensor& v,
                                    const AttentionOptions& options = {});

struct AttentionGrads {
  DistTensor q;
  DistTensor k;
  DistTensor v;
};
// The fused backward, given the gradient of `forward.out`. The keys may be only some of those that `forward` covers, as
// in ring attention. It takes no dropout, and is not itself differentiable.
AttentionGrads attention_backward(const DistTensor& grad, const DistTensor& q, const DistTensor& k, const DistTensor& v,
                                  const AttentionOutputs& forward, const AttentionOptions& options = {});

// Rotary position embedding of [batch, positions, heads, size]: element i turns with element i + size / 2.
DistTensor rope(const DistTensor& x, double base = 10000, std::int64_t first_position = 0);

}  // namespace meshgrad
