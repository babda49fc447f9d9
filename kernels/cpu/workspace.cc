#include "meshgrad/kernels/cpu/workspace.h"

#include <sys/mman.h>

#include <cstdlib>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::kernels::cpu {

void* workspace(std::int64_t bytes) {
  // On a huge page, packed blocks spread evenly over the second-level cache's sets.
  constexpr std::int64_t kHugePage = 2 << 20;
  static void* block = nullptr;
  static std::int64_t size = 0;
  if (bytes <= size) return block;
  std::free(block);
  size = 0;
  const std::int64_t rounded = (bytes + kHugePage - 1) / kHugePage * kHugePage;
  block = std::aligned_alloc(kHugePage, rounded);
  if (block == nullptr) internal::fail("out of host memory: a kernel needs ", bytes, " bytes of scratch");
  madvise(block, rounded, MADV_HUGEPAGE);
  size = rounded;
  return block;
}

}  // namespace meshgrad::kernels::cpu
