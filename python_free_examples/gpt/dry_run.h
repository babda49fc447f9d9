#pragma once

#include "gpt/options.h"

namespace gpt {

// --dry_run: plays the first rank of each pipeline stage in this process, and reports what a step would need.
void plan_run(const Options& options);

}  // namespace gpt
