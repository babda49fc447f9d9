#pragma once

#include <vector>

#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// A transport whose collectives go through memory that these world ranks share, and whose exchanges go through
// `messages`. It is `messages` itself if they cannot share memory.
// Collective over the ranks, of which this one is at `index`.
std::unique_ptr<Transport> over_shared_memory(std::unique_ptr<Transport> messages, const std::vector<int>& ranks,
                                              int index);

}  // namespace meshgrad::internal
