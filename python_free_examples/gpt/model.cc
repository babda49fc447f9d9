#include "gpt/model.h"

#include <cmath>

namespace gpt {
namespace {

constexpr double kDeviation = 0.02;

mg::nn::LinearOptions plain() { return {true, mg::nn::normal_init(kDeviation), mg::nn::constant_init(0)}; }

// Two of these add to the residual stream in each block, so they start smaller in a deeper model.
mg::nn::LinearOptions residual(const Config& config) {
  return {true, mg::nn::normal_init(kDeviation / std::sqrt(2.0 * config.layers)), mg::nn::constant_init(0)};
}

std::vector<Block> make_blocks(const mg::nn::Scope& scope, const Config& config) {
  std::vector<Block> blocks;
  blocks.reserve(config.layers);
  for (int i = 0; i < config.layers; ++i) blocks.emplace_back(scope / i, config);
  return blocks;
}

}  // namespace

Block::Block(const mg::nn::Scope& scope, const Config& config)
    : Module(scope),
      attention_norm(scope / "attention_norm", config.width, config.eps),
      attention(scope / "attention", config.width, config.heads, {true, config.dropout, plain(), residual(config)}),
      mlp_norm(scope / "mlp_norm", config.width, config.eps),
      up(scope / "up", config.width, config.hidden, plain()),
      down(scope / "down", config.hidden, config.width, residual(config)),
      dropout_(scope / "dropout", config.dropout),
      gelu_(config.gelu) {}

mg::DistTensor Block::operator()(const mg::DistTensor& input, mg::nn::KeyValueCache* cache) const {
  mg::DistTensor x = input_(input);
  x = x + dropout_(cache != nullptr ? attention(attention_norm(x), *cache) : attention(attention_norm(x)));
  return x + dropout_(down(mg::gelu(up(mlp_norm(x)), gelu_)));
}

Model::Model(const mg::nn::Scope& scope, const Config& config)
    : Module(scope),
      tokens(scope / "embed" / "tokens", config.vocab, config.width, mg::nn::normal_init(kDeviation)),
      positions(scope / "embed" / "positions", config.positions, config.width, mg::nn::normal_init(kDeviation)),
      blocks(make_blocks(scope / "blocks", config)),
      final_norm(scope / "final" / "norm", config.width, config.eps),
      head(scope / "final" / "head", tokens.weight),
      dropout_(scope / "embed" / "dropout", config.dropout) {}

mg::DistTensor Model::embed(const mg::DistTensor& ids, std::int64_t first_position) const {
  const mg::DistTensor x = tokens(ids);
  const std::int64_t end = first_position + ids.size(1);
  return dropout_(x + positions(mg::arange(first_position, end, 1, x.mesh(), {}, {mg::DType::kInt64, ids.device()})));
}

mg::DistTensor Model::operator()(const mg::DistTensor& ids) const {
  mg::pipeline::Tensors values{ids};
  for (const mg::pipeline::Layer& layer : layers(false)) values = layer(values);
  return values[0];
}

std::vector<mg::pipeline::Layer> Model::layers(bool recompute) const {
  std::vector<mg::pipeline::Layer> result;
  result.reserve(blocks.size());
  for (const Block& block : blocks) {
    result.emplace_back([this, &block, recompute](const mg::pipeline::Tensors& in) -> mg::pipeline::Tensors {
      const mg::DistTensor x = &block == &blocks.front() ? embed(in[0]) : in[0];
      const mg::DistTensor y = recompute ? mg::recompute([&block, x] { return block(x); }) : block(x);
      return {&block == &blocks.back() ? head(final_norm(y)) : y};
    });
  }
  return result;
}

mg::DistTensor Model::next_logits(const mg::DistTensor& ids, Cache& cache) const {
  cache.resize(blocks.size());
  mg::DistTensor x = embed(ids, cache.front().positions());
  for (std::size_t i = 0; i < blocks.size(); ++i) x = blocks[i](x, &cache[i]);
  return head(final_norm(mg::select(x, 1, -1)));
}

std::vector<double> layer_costs(const Config& config, std::int64_t context) {
  std::vector<double> costs(config.layers,
                            static_cast<double>(config.width * (4 * config.width + 2 * config.hidden + context)));
  costs.back() += static_cast<double>(config.width * config.vocab);
  return costs;
}

mg::nn::Plan make_plan(const mg::Mesh& mesh, bool sequence_parallel) {
  mg::nn::Plan plan{.mesh = mesh, .gather_units = "blocks.*"};
  plan.placements = {
      {"embed.tokens.weight", "tp", mg::Shard(0)},  // by vocabulary, and so are the logits
      {"*.qkv.weight", "tp", mg::Shard(0)},         // by head
      {"*.qkv.bias", "tp", mg::Shard(0)},          {"*.out.weight", "tp", mg::Shard(1)},
      {"*.up.weight", "tp", mg::Shard(0)},         {"*.up.bias", "tp", mg::Shard(0)},
      {"*.down.weight", "tp", mg::Shard(1)},
  };
  if (sequence_parallel) {
    for (const char* name : {"embed.tokens.output", "*.out.output", "*.down.output"})
      plan.placements.push_back({name, "tp", mg::Shard(1)});
    for (const char* name : {"*.qkv.input", "*.up.input", "final.head.input"})
      plan.placements.push_back({name, "tp", mg::Replicate()});
  }
  return plan;
}

mg::nn::Plan make_plan(const mg::pipeline::Pipeline& pipeline, int layers, bool sequence_parallel) {
  mg::nn::Plan plan = make_plan(pipeline.first_mesh(), sequence_parallel);
  for (int i = 0; i < layers; ++i) plan.meshes.push_back({"blocks." + std::to_string(i), pipeline.mesh_of(i)});
  plan.meshes.push_back({"final", pipeline.last_mesh()});
  return plan;
}

}  // namespace gpt
