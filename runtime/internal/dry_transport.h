#pragma once

#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// The transport of a dry run. It sends nothing, but holds tensors for as long as a real one would.
Transport& dry_transport();

}  // namespace meshgrad::internal
