#pragma once

#include <cstddef>

#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// Zeroed memory that all the members of a group see, for as long as their processes last. It has no name in the file
// system, so a killed job leaves nothing behind. Collective over the group, through `messages`. Null on all members if
// they are on several hosts, or if any of them cannot map it or has MESHGRAD_NO_SHARED_MEMORY=1.
std::byte* map_shared_region(Transport& messages, int index, std::int64_t bytes);

}  // namespace meshgrad::internal
