#pragma once

#include "meshgrad/train/checkpoint/checkpoints.h"

namespace meshgrad::internal {

// Loads one checkpoint, or returns what is damaged in it. A whole one that does not fit the state is an Error. The
// state changes only after every rank has checked all that it will read. Collective.
std::optional<std::string> load_checkpoint(const std::string& path, TrainingState& state);

}  // namespace meshgrad::internal
