#include "meshgrad/runtime/internal/host_allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {
namespace {

constexpr std::int64_t kAlignment = 64;
// Blocks this large are mapped directly, so that releasing one lowers the resident memory.
constexpr std::int64_t kMapped = 256 << 10;
constexpr std::int64_t kAlwaysCached = 64 << 20;

struct SizeClass {
  int index;
  std::int64_t bytes;
};

SizeClass size_class(std::int64_t bytes) {
  const auto last_line = static_cast<std::uint64_t>((bytes - 1) / kAlignment);
  const int shift = std::max(0, static_cast<int>(std::bit_width(last_line)) - 4);
  const auto top = static_cast<std::int64_t>(last_line >> shift);
  return {static_cast<int>(8 * shift + top), ((top + 1) << shift) * kAlignment};
}

void* system_allocate(std::int64_t bytes) {
  if (bytes < kMapped) return std::aligned_alloc(kAlignment, bytes);
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) return nullptr;
  madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

void system_free(void* block, std::int64_t bytes) {
  if (bytes < kMapped) {
    std::free(block);
  } else {
    munmap(block, bytes);
  }
}

}  // namespace

void* HostAllocator::allocate(std::int64_t bytes) {
  const SizeClass size = size_class(bytes);
  void* block = free_lists_[size.index];
  if (block != nullptr) {
    free_lists_[size.index] = free_lists_[size.index]->next;
    cached_ -= size.bytes;
  } else {
    block = allocate_fresh(size.bytes);
  }
  in_use_ += size.bytes;
  most_in_use_ = std::max(most_in_use_, in_use_);
  return block;
}

void* HostAllocator::allocate_fresh(std::int64_t bytes) {
  // A cache much larger than anything that was ever live holds sizes that the program no longer asks for.
  if (cached_ > kAlwaysCached + 2 * most_in_use_) empty_cache();
  if (void* block = system_allocate(bytes)) return block;
  const std::int64_t cached = cached_;
  empty_cache();
  if (void* block = system_allocate(bytes)) return block;
  fail("out of host memory: asked for ", bytes, " bytes, with ", in_use_, " in use and ", cached, " cached");
}

void HostAllocator::free(void* block, std::int64_t bytes) noexcept {
  const SizeClass size = size_class(bytes);
  free_lists_[size.index] = new (block) FreeBlock{free_lists_[size.index], size.bytes};
  cached_ += size.bytes;
  in_use_ -= size.bytes;
}

void HostAllocator::empty_cache() {
  for (FreeBlock*& head : free_lists_) {
    while (FreeBlock* block = head) {
      head = block->next;
      system_free(block, block->bytes);
    }
  }
  cached_ = 0;
}

}  // namespace meshgrad::internal
