#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace meshgrad::cuda {

// Device memory in the order of the compute stream: a freed block is handed out again at once, because whatever its
// next owner queues runs after whatever its last owner queued. Work on another stream must keep its tensors until the
// compute stream has been made to wait for it.
//
// Blocks come in eight sizes to each doubling and are never split, so a step that repeats finds every block it needs.
class DeviceAllocator {
 public:
  void* allocate(std::int64_t bytes);
  void free(void* block, std::int64_t bytes) noexcept;
  void empty_cache();
  std::int64_t cached_bytes() const { return cached_; }

  DeviceAllocator();

 private:
  std::int64_t block_size(std::int64_t bytes) const;
  void* allocate_fresh(std::int64_t size, std::int64_t asked);

  // Without the cache every tensor is an allocation of its exact size, whose bounds a sanitizer can check.
  bool caching_;
  std::unordered_map<std::int64_t, std::vector<void*>> free_blocks_;
  std::int64_t cached_ = 0;
  std::int64_t in_use_ = 0;
};

}  // namespace meshgrad::cuda
