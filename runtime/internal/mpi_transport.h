#pragma once

#include <vector>

#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// The transport for host memory among these world ranks. Collective over them.
std::unique_ptr<Transport> make_mpi_transport(const std::vector<int>& ranks);

}  // namespace meshgrad::internal
