#include "meshgrad/runtime/memory.h"

#include <algorithm>

#include "meshgrad/runtime/internal/device_backend.h"
#include "meshgrad/runtime/internal/dry_job.h"
#include "meshgrad/runtime/internal/host_allocator.h"
#include "meshgrad/runtime/internal/storage.h"

namespace meshgrad {
namespace {

constinit internal::HostAllocator host_allocator;
constinit MemoryStats all_stats[2];

MemoryStats& stats_of(Device device) { return all_stats[static_cast<int>(device)]; }

std::byte* allocate(std::int64_t bytes, Device device) {
  if (device == Device::kCpu) return static_cast<std::byte*>(bytes == 0 ? nullptr : host_allocator.allocate(bytes));
  internal::DeviceBackend& backend = internal::cuda_backend();
  return static_cast<std::byte*>(bytes == 0 ? nullptr : backend.allocate(bytes));
}

class OwnedStorage final : public internal::Storage {
 public:
  OwnedStorage(std::byte* data, std::int64_t bytes, Device device) : Storage(data, device), bytes_(bytes) {
    MemoryStats& stats = stats_of(device);
    stats.live_bytes += bytes;
    stats.peak_bytes = std::max(stats.peak_bytes, stats.live_bytes);
  }

  ~OwnedStorage() override {
    stats_of(device).live_bytes -= bytes_;
    if (data == nullptr) return;
    if (device == Device::kCpu) {
      host_allocator.free(data, bytes_);
    } else {
      internal::cuda_backend().free(data, bytes_);
    }
  }

 private:
  std::int64_t bytes_;
};

}  // namespace

internal::Ref<internal::Storage> internal::allocate_storage(std::int64_t bytes, Device device) {
  return Ref<Storage>(new OwnedStorage(is_dry() ? nullptr : allocate(bytes, device), bytes, device));
}

internal::Ref<internal::Storage> internal::allocate_host_storage(std::int64_t bytes) {
  return Ref<Storage>(new OwnedStorage(allocate(bytes, Device::kCpu), bytes, Device::kCpu));
}

MemoryStats memory_stats(Device device) {
  MemoryStats stats = stats_of(device);
  if (internal::is_dry()) return stats;
  stats.cached_bytes = device == Device::kCpu ? host_allocator.cached_bytes() : internal::cuda_backend().cached_bytes();
  return stats;
}

void reset_peak_memory(Device device) { stats_of(device).peak_bytes = stats_of(device).live_bytes; }

void empty_cache(Device device) {
  if (internal::is_dry()) return;
  if (device == Device::kCpu) {
    host_allocator.empty_cache();
  } else {
    internal::cuda_backend().empty_cache();
  }
}

}  // namespace meshgrad
