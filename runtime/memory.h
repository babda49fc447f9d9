#pragma once

#include <cstdint>

#include "meshgrad/runtime/device.h"

namespace meshgrad {

// This rank's tensor memory on one device.
struct MemoryStats {
  std::int64_t live_bytes = 0;
  std::int64_t peak_bytes = 0;    // the most that was live since the last reset
  std::int64_t cached_bytes = 0;  // freed by tensors, and kept for the next ones
};

MemoryStats memory_stats(Device device);
void reset_peak_memory(Device device);

// Gives cached memory back to the system.
void empty_cache(Device device);

}  // namespace meshgrad
