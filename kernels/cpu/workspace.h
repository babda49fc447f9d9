#pragma once

#include <cstdint>

namespace meshgrad::kernels::cpu {

// Uninitialised scratch memory, aligned to 64 bytes, which the next call may take away. One block serves all kernels,
// so it stays in the cache. It is not tensor memory, and `memory_stats` leaves it out.
void* workspace(std::int64_t bytes);

template <class T>
T* workspace_of(std::int64_t count) {
  return static_cast<T*>(workspace(count * static_cast<std::int64_t>(sizeof(T))));
}

}  // namespace meshgrad::kernels::cpu
