// GPT-2, written once on global tensors. Its plan alone makes it parallel.
#pragma once

#include <meshgrad/meshgrad.h>

namespace gpt {

namespace mg = meshgrad;

struct Config {
  int layers = 0;
  std::int64_t heads = 0;
  std::int64_t width = 0;
  std::int64_t hidden = 0;  // of the MLP
  std::int64_t vocab = 0;
  std::int64_t positions = 0;
  double eps = 1e-5;
  mg::GeluApproximation gelu = mg::GeluApproximation::kTanh;
  double dropout = 0;
};

class Block : public mg::nn::Module {
 public:
  Block(const mg::nn::Scope& scope, const Config& config);
  mg::DistTensor operator()(const mg::DistTensor& input, mg::nn::KeyValueCache* cache = nullptr) const;

  mg::nn::LayerNorm attention_norm;
  mg::nn::SelfAttention attention;
  mg::nn::LayerNorm mlp_norm;
  mg::nn::Linear up;
  mg::nn::Linear down;

 private:
  mg::nn::Dropout dropout_;
  mg::GeluApproximation gelu_;
  mg::nn::Boundary input_ = boundary("input");
};

// One for each block. It is empty at the start of a text.
using Cache = std::vector<mg::nn::KeyValueCache>;

class Model : public mg::nn::Module {
 public:
  Model(const mg::nn::Scope& scope, const Config& config);

  // From ids [batch, positions] to logits [batch, positions, vocab].
  mg::DistTensor operator()(const mg::DistTensor& ids) const;
  // The same as one layer for each block, with the embedding in the first and the head in the last.
  std::vector<mg::pipeline::Layer> layers(bool recompute) const;
  // The logits [batch, vocab] of the token after `ids`, which follow those that the cache has seen and join them.
  mg::DistTensor next_logits(const mg::DistTensor& ids, Cache& cache) const;

  mg::nn::Embedding tokens;
  mg::nn::Embedding positions;
  std::vector<Block> blocks;
  mg::nn::LayerNorm final_norm;
  mg::nn::Linear head;

 private:
  mg::DistTensor embed(const mg::DistTensor& ids, std::int64_t first_position = 0) const;

  mg::nn::Dropout dropout_;
};

// The multiplications for each token in each of Model::layers.
std::vector<double> layer_costs(const Config& config, std::int64_t context);

// Tensor parallel over "tp". Data parallelism needs no rule: the batch is sharded.
mg::nn::Plan make_plan(const mg::Mesh& mesh, bool sequence_parallel = false);
// The same, with each block on its pipeline stage.
mg::nn::Plan make_plan(const mg::pipeline::Pipeline& pipeline, int layers, bool sequence_parallel);

}  // namespace gpt
