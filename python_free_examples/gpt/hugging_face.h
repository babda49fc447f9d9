// GPT-2 as a Hugging Face folder: config.json and model.safetensors.
#pragma once

#include "gpt/model.h"

namespace gpt {

Config read_config(const std::string& folder);

// Checks every tensor's name and shape before it changes the model. Each rank reads only its own shards.
void load_weights(const Model& model, const std::string& folder);

}  // namespace gpt
