#pragma once

#include "replay/case.h"

namespace meshgrad::replay {

// Runs a case on the default device, and says on every rank what is wrong: nothing, if it passes. Collective.
std::string replay_case(const Case& test, const Mesh& mesh);

}  // namespace meshgrad::replay
