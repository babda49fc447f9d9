#pragma once

#include "gpt/model.h"

namespace gpt {

// `tokens` bytes of text that follow a line break, as valid UTF-8 with no control characters but tabs and line breaks.
// Collective, and the same on every rank.
std::string sample_text(const Model& model, std::int64_t context, std::int64_t tokens);

}  // namespace gpt
