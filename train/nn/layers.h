// Standard layers, with PyTorch's parameter names and default initialisation.
#pragma once

#include "meshgrad/eager/ops/attention.h"
#include "meshgrad/train/nn/module.h"

namespace meshgrad::nn {

struct LinearOptions {
  bool bias = true;
  // Both default to uniform within 1 / sqrt(inputs).
  Init weight_init;
  Init bias_init;
};

// "weight" is [out, in] and "bias" is [out]. Shard(0) of both is column parallel; Shard(1) of the weight is row
// parallel.
class Linear : public Module {
 public:
  Linear(const Scope& scope, std::int64_t in, std::int64_t out, const LinearOptions& options = {})
      : Linear(scope, Shape{in}, Shape{out}, options) {}
  // With several dims of features, such as [heads, size].
  Linear(const Scope& scope, const Shape& in, const Shape& out, const LinearOptions& options = {});
  // With another layer's [out, in] weight, and no bias.
  Linear(const Scope& scope, const Parameter& tied_weight);

  DistTensor operator()(const DistTensor& x) const;

  Parameter weight;
  Parameter bias;

 private:
  int in_dims_ = 1;
  Boundary input_ = boundary("input");
  Boundary output_ = boundary("output");
};

// "weight" is [entries, width].
class Embedding : public Module {
 public:
  Embedding(const Scope& scope, std::int64_t entries, std::int64_t width, const Init& init = normal_init(1));

  DistTensor operator()(const DistTensor& ids) const;

  Parameter weight;

 private:
  Boundary input_ = boundary("input");
  Boundary output_ = boundary("output");
};

// "weight" and "bias" are [width].
class LayerNorm : public Module {
 public:
  LayerNorm(const Scope& scope, std::int64_t width, double eps = 1e-5);

  DistTensor operator()(const DistTensor& x) const;

  Parameter weight;
  Parameter bias;

 private:
  double eps_;
  Boundary input_ = boundary("input");
};

// "weight" is [width].
class RMSNorm : public Module {
 public:
  RMSNorm(const Scope& scope, std::int64_t width, double eps = 1e-6);

  DistTensor operator()(const DistTensor& x) const;

  Parameter weight;

 private:
  double eps_;
  Boundary input_ = boundary("input");
};

// Drops only while training.
class Dropout : public Module {
 public:
  Dropout(const Scope& scope, double p);

  DistTensor operator()(const DistTensor& x) const;

 private:
  double p_;
};

struct SelfAttentionOptions {
  bool causal = false;
  double dropout = 0;  // of the attention weights, while training
  LinearOptions qkv;
  LinearOptions out;
};

// One attention layer's keys and values so far, each [batch, positions, heads, size]. They are undefined at first, and
// keep the layout in which they were made, so under tensor parallelism a rank holds only its own heads.
struct KeyValueCache {
  DistTensor keys;
  DistTensor values;

  std::int64_t positions() const { return keys.defined() ? keys.size(1) : 0; }
  void append(const DistTensor& new_keys, const DistTensor& new_values);
};

// Multi-head attention of [batch, positions, width] to itself. The heads stay a dim, so any number of them can be split
// over any number of ranks: "qkv.weight" is [heads, 3, size, width] and "out.weight" is [width, heads, size].
class SelfAttention : public Module {
 public:
  SelfAttention(const Scope& scope, std::int64_t width, std::int64_t heads, const SelfAttentionOptions& options = {});

  // The optional mask is as in AttentionOptions.
  DistTensor operator()(const DistTensor& x, const DistTensor& mask = {}) const;
  // For positions that follow those in the cache, which they also see and are added to.
  DistTensor operator()(const DistTensor& x, KeyValueCache& cache, const DistTensor& mask = {}) const;

  Linear qkv;
  Linear out;

 private:
  bool causal_;
  double dropout_;
};

}  // namespace meshgrad::nn
