#pragma once

#include <cstdint>

namespace meshgrad::kernels::cpu {

inline constexpr std::int64_t kCacheLine = 64;

// Brings a matrix towards the cache a line at a time, so that arithmetic can hide the wait. The CPU does not do this by
// itself for short rows that lie far apart.
class Prefetcher {
 public:
  Prefetcher() = default;
  // The stride and the columns count elements of `element_bytes`.
  Prefetcher(const void* data, std::int64_t element_bytes, std::int64_t rows, std::int64_t columns, std::int64_t stride)
      : row_(static_cast<const char*>(data)),
        rows_(rows),
        row_bytes_(columns * element_bytes),
        stride_(stride * element_bytes) {}

  void step() {
    if (rows_ == 0) return;
    __builtin_prefetch(row_ + offset_, 0, 2);
    offset_ += kCacheLine;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    row_ += stride_;
    --rows_;
  }

 private:
  const char* row_ = nullptr;
  std::int64_t rows_ = 0;
  std::int64_t row_bytes_ = 0;
  std::int64_t stride_ = 0;
  std::int64_t offset_ = 0;
};

}  // namespace meshgrad::kernels::cpu
