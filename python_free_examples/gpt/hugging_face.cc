#include "gpt/hugging_face.h"

#include <nlohmann/json.hpp>
#include <sstream>

namespace gpt {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kLargestConfig = 1 << 20;
constexpr std::int64_t kLargestSize = 1 << 24;

std::int64_t size_in(const Json& config, const std::string& key) {
  const auto found = config.find(key);
  if (found == config.end() || !found->is_number_integer() || *found < 1 || *found > kLargestSize) {
    throw mg::Error(key + " must be a whole number from 1 to " + std::to_string(kLargestSize));
  }
  return found->get<std::int64_t>();
}

void require(const Json& config, const std::string& key, const Json& value) {
  if (config.contains(key) && config[key] != value) {
    throw mg::Error(key + " is " + config[key].dump() + ", but only GPT-2's " + value.dump() + " is supported");
  }
}

Config parse_config(const mg::DenseTensor& file) {
  if (file.numel() > kLargestConfig) throw mg::Error("it is larger than 1 MiB");
  const std::string_view text(static_cast<const char*>(file.raw_data()), file.numel());
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) throw mg::Error("it is UTF-16; save it as UTF-8");
  const Json json = Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    if (depth > 16) throw mg::Error("it nests more than 16 levels deep");
    return true;
  });
  if (!json.is_object()) throw mg::Error("it is not a JSON object");
  require(json, "model_type", "gpt2");
  require(json, "tie_word_embeddings", true);
  require(json, "scale_attn_weights", true);
  require(json, "scale_attn_by_inverse_layer_idx", false);
  require(json, "add_cross_attention", false);
  Config config{.layers = static_cast<int>(size_in(json, "n_layer")),
                .heads = size_in(json, "n_head"),
                .width = size_in(json, "n_embd"),
                .vocab = size_in(json, "vocab_size"),
                .positions = size_in(json, "n_positions"),
                .eps = json.value("layer_norm_epsilon", 1e-5)};
  config.hidden = json.value("n_inner", Json()).is_null() ? 4 * config.width : size_in(json, "n_inner");
  const std::string activation = json.value("activation_function", "gelu_new");
  if (activation == "gelu") {
    config.gelu = mg::GeluApproximation::kNone;
  } else if (activation != "gelu_pytorch_tanh") {
    require(json, "activation_function", "gelu_new");
  }
  return config;
}

// One parameter as the file has it: `stored`, which viewed as `split` and permuted by `order` is the parameter.
struct Source {
  std::string name;
  mg::DistTensor parameter;
  mg::Shape stored;
  mg::Shape order;

  mg::Shape split() const {
    mg::Shape shape = parameter.shape();
    for (int dim = 0; dim < order.ndim(); ++dim) shape[static_cast<int>(order[dim])] = parameter.shape()[dim];
    return shape;
  }
};

// The file's matrices are [in, out], and its fused QKV is ordered [3, heads, size].
std::vector<Source> sources_of(const Model& model) {
  std::vector<Source> sources;
  const auto as_is = [&](const std::string& name, const mg::nn::Parameter& parameter) {
    sources.push_back(
        {name, parameter.tensor(), parameter.tensor().shape(), mg::Rule::factors(0, parameter.tensor().ndim())});
  };
  const auto norm = [&](const std::string& name, const mg::nn::LayerNorm& layer) {
    as_is(name + ".weight", layer.weight);
    as_is(name + ".bias", layer.bias);
  };
  const auto linear = [&](const std::string& name, const mg::nn::Linear& layer, const mg::Shape& order,
                          const mg::Shape& bias_order) {
    const std::int64_t out = layer.bias.tensor().numel();
    sources.push_back({name + ".weight", layer.weight.tensor(), {layer.weight.tensor().numel() / out, out}, order});
    sources.push_back({name + ".bias", layer.bias.tensor(), {out}, bias_order});
  };
  as_is("wte.weight", model.tokens.weight);
  as_is("wpe.weight", model.positions.weight);
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    const Block& block = model.blocks[i];
    const std::string prefix = "h." + std::to_string(i);
    norm(prefix + ".ln_1", block.attention_norm);
    linear(prefix + ".attn.c_attn", block.attention.qkv, {2, 1, 3, 0}, {1, 0, 2});
    linear(prefix + ".attn.c_proj", block.attention.out, {2, 0, 1}, {0});
    norm(prefix + ".ln_2", block.mlp_norm);
    linear(prefix + ".mlp.c_fc", block.up, {1, 0}, {0});
    linear(prefix + ".mlp.c_proj", block.down, {1, 0}, {0});
  }
  norm("ln_f", model.final_norm);
  return sources;
}

}  // namespace

Config read_config(const std::string& folder) {
  const std::string path = folder + "/config.json";
  const mg::DenseTensor file = mg::map_file(path);
  try {
    return parse_config(file);
  } catch (const std::exception& error) {
    throw mg::Error("cannot use " + path + ": " + error.what());
  }
}

void load_weights(const Model& model, const std::string& folder) {
  const std::string path = folder + "/model.safetensors";
  const mg::SafetensorsFile file(path);
  const std::string prefix = file.contains("transformer.wte.weight") ? "transformer." : "";
  const std::vector<Source> sources = sources_of(model);
  for (const Source& source : sources) {
    const mg::DenseTensor found = file.read(prefix + source.name);
    if (found.shape() == source.stored && mg::is_floating_point(found.dtype())) continue;
    std::ostringstream message;
    message << path << ": " << prefix << source.name << " is " << found.dtype() << found.shape()
            << ", but config.json calls for floats of shape " << source.stored;
    throw mg::Error(message.str());
  }
  for (const Source& source : sources) {
    mg::Placements placements = source.parameter.placements();
    for (mg::Placement& placement : placements) {
      if (placement.is_shard()) placement = mg::Shard(static_cast<int>(source.order[placement.dim()]));
    }
    const mg::DenseTensor whole = file.read(prefix + source.name).view(source.split());
    const mg::DistTensor stored = mg::from_dense(whole, source.parameter.mesh(), placements, mg::Device::kCpu);
    mg::nn::assign(source.parameter, mg::permute(stored, source.order));
  }
}

}  // namespace gpt
