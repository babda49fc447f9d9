#pragma once

#include "meshgrad/runtime/internal/device_backend.h"

namespace meshgrad::cuda {

// Ranges through NVTX, and times from events on the compute stream.
std::unique_ptr<internal::DeviceTimeline> make_timeline();

}  // namespace meshgrad::cuda
