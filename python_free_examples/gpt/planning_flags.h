// train_gpt's flags that size the job and guide --mesh=auto.
#pragma once

#include <absl/flags/flag.h>

#include "gpt/options.h"

namespace gpt {

// The flag library does not say whether a flag that has its default value was given. So those that --mesh=auto must
// keep add their names here whenever they are set: on the command line, by a --flagfile or by --fromenv.
std::set<std::string>& given_flags();

// Fills in `planning`, and the mesh, which for auto has all ranks on "dp" until a plan is chosen. It needs `dry_run`.
void read_mesh_flags(const absl::Flag<std::string>& mesh, Options& options);

}  // namespace gpt
