#include "bert/model.h"

namespace bert {
namespace {

mg::nn::Init zeros() { return mg::nn::constant_init(0); }

mg::nn::Linear linear(const mg::nn::Scope& scope, std::int64_t in, const mg::Shape& out) {
  return {scope, mg::Shape{in}, out, {true, zeros(), zeros()}};
}

}  // namespace

AddAndNorm::AddAndNorm(const mg::nn::Scope& scope, std::int64_t in, const Config& config)
    : Module(scope),
      weight(parameter("weight", {in, config.width}, zeros())),
      bias(parameter("bias", {config.width}, zeros())),
      norm(scope / "norm", config.width),
      eps_(config.eps) {}

mg::DistTensor AddAndNorm::operator()(const mg::DistTensor& x, const mg::DistTensor& residual) const {
  const mg::FusedFcOptions options{.fc_bias = bias(),
                                   .scale = norm.weight(),
                                   .bias = norm.bias(),
                                   .x_num_col_dims = 2,
                                   .begin_norm_axis = 2,
                                   .eps = eps_};
  return mg::fused_fc_elementwise_layernorm(x, weight(), residual, options).out;
}

Block::Block(const mg::nn::Scope& scope, const Config& config)
    : Module(scope),
      query(linear(scope / "query", config.width, {config.heads, config.width / config.heads})),
      key(linear(scope / "key", config.width, query.bias.tensor().shape())),
      value(linear(scope / "value", config.width, query.bias.tensor().shape())),
      out(scope / "out", config.width, config),
      up(linear(scope / "up", config.width, {config.hidden})),
      down(scope / "down", config.hidden, config) {}

mg::DistTensor Block::operator()(const mg::DistTensor& x, const mg::DistTensor& key_mask) const {
  const mg::DistTensor y = out(mg::attention(query(x), key(x), value(x), {.mask = key_mask}), x);
  return down(mg::gelu(up(y)), y);
}

Model::Model(const mg::nn::Scope& scope, const Config& config)
    : Module(scope),
      tokens(scope / "tokens", config.vocab, config.width, zeros()),
      positions(scope / "positions", config.positions, config.width, zeros()),
      token_types(scope / "token_types", config.token_types, config.width, zeros()),
      norm(scope / "norm", config.width),
      eps_(config.eps) {
  for (int i = 0; i < config.layers; ++i) blocks.emplace_back(scope / "blocks" / i, config);
}

mg::DistTensor Model::operator()(const mg::DistTensor& ids, const mg::DistTensor& mask) const {
  const mg::DistTensor types = mg::zeros_like(ids);
  const mg::DistTensor places = types + mg::arange(0, ids.size(1), 1, mesh(), {}, {ids.dtype(), ids.device()});
  mg::DistTensor x = mg::fused_embedding_eltwise_layernorm({ids, types, places},
                                                           {tokens.weight(), token_types.weight(), positions.weight()},
                                                           norm.weight(), norm.bias(), eps_);
  const mg::DistTensor key_mask = mg::unsqueeze(mg::unsqueeze(mask, 1), 1);
  for (const Block& block : blocks) x = block(x, key_mask);
  return x;
}

mg::nn::Plan make_plan(const mg::Mesh& mesh) {
  mg::nn::Plan plan{mesh};
  for (const std::string layer : {"*.query", "*.key", "*.value", "*.up"}) {  // by their outputs
    for (const char* name : {".weight", ".bias"}) plan.placements.push_back({layer + name, "tp", mg::Shard(0)});
  }
  for (const char* name : {"*.out.weight", "*.down.weight"})  // by their inputs
    plan.placements.push_back({name, "tp", mg::Shard(0)});
  return plan;
}

}  // namespace bert
