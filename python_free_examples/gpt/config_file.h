// The text of Hugging Face's config.json for GPT-2.
#pragma once

#include "gpt/model.h"

namespace gpt {

// Throws a std::exception for a model that this one cannot match, and for more than 1 MiB, 16 levels or 1024 objects.
Config parse_config(std::string_view text);

std::string config_text(const Config& config);

}  // namespace gpt
