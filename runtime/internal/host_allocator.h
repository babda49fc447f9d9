#pragma once

#include <array>
#include <cstdint>

namespace meshgrad::internal {

// Keeps freed blocks in size classes, eight to each doubling, so that a steady training step neither calls the system
// nor takes a page fault.
class HostAllocator {
 public:
  void* allocate(std::int64_t bytes);
  void free(void* block, std::int64_t bytes) noexcept;
  void empty_cache();
  std::int64_t cached_bytes() const { return cached_; }

 private:
  struct FreeBlock {
    FreeBlock* next;
    std::int64_t bytes;
  };

  void* allocate_fresh(std::int64_t bytes);

  std::array<FreeBlock*, 512> free_lists_{};
  std::int64_t cached_ = 0;
  std::int64_t in_use_ = 0;
  std::int64_t most_in_use_ = 0;
};

}  // namespace meshgrad::internal
