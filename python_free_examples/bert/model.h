// BERT's encoder, for inference, written once on global tensors. Its plan alone makes it parallel.
#pragma once

#include <meshgrad/meshgrad.h>

namespace bert {

namespace mg = meshgrad;

struct Config {
  int layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;
  std::int64_t hidden = 0;  // of the MLP
  std::int64_t vocab = 0;
  std::int64_t positions = 0;
  std::int64_t token_types = 0;
  double eps = 0;
};

// layer_norm(x weight + bias + residual) as one fused op, which takes its weight as [in, out].
class AddAndNorm : public mg::nn::Module {
 public:
  AddAndNorm(const mg::nn::Scope& scope, std::int64_t in, const Config& config);
  mg::DistTensor operator()(const mg::DistTensor& x, const mg::DistTensor& residual) const;

  mg::nn::Parameter weight;
  mg::nn::Parameter bias;
  mg::nn::LayerNorm norm;

 private:
  double eps_;
};

struct Block : mg::nn::Module {
  Block(const mg::nn::Scope& scope, const Config& config);
  mg::DistTensor operator()(const mg::DistTensor& x, const mg::DistTensor& key_mask) const;

  mg::nn::Linear query;
  mg::nn::Linear key;
  mg::nn::Linear value;
  AddAndNorm out;
  mg::nn::Linear up;
  AddAndNorm down;
};

// Its weights are zeros until they are loaded.
class Model : public mg::nn::Module {
 public:
  Model(const mg::nn::Scope& scope, const Config& config);

  // From ids [batch, positions] to [batch, positions, width]. The bool `mask` is shaped like them, and false at
  // padding.
  mg::DistTensor operator()(const mg::DistTensor& ids, const mg::DistTensor& mask) const;

  mg::nn::Embedding tokens;
  mg::nn::Embedding positions;
  mg::nn::Embedding token_types;
  mg::nn::LayerNorm norm;
  std::vector<Block> blocks;

 private:
  double eps_;
};

// Tensor parallel over "tp". The tables stay whole, so that their lookups and norm are one kernel.
mg::nn::Plan make_plan(const mg::Mesh& mesh);

}  // namespace bert
