// Doubles of the CUDA runtime's memory calls.
#include <cstdlib>
#include <cstring>
#include <map>

#include "cuda_on_host/device.h"
#include "meshgrad/runtime/internal/settings.h"

namespace meshgrad::cuda_on_host {
namespace {

class Blocks {
 public:
  void* allocate(std::size_t bytes) {
    void* block = nullptr;
    if (posix_memalign(&block, 256, bytes) != 0) return nullptr;
    // Whatever reads memory that nothing has written gets NaN, or -1.
    std::memset(block, 0xff, bytes);
    sizes_[reinterpret_cast<std::uintptr_t>(block)] = bytes;
    used_ += bytes;
    return block;
  }

  // Like the real calls, it first waits for the whole device.
  cudaError_t free(void* block) {
    if (block == nullptr) return cudaSuccess;
    const auto found = sizes_.find(reinterpret_cast<std::uintptr_t>(block));
    if (found == sizes_.end()) misuse("freed a pointer that does not start a live block");
    ++counters().host_waits;
    drain_all();
    used_ -= found->second;
    sizes_.erase(found);
    std::free(block);
    return cudaSuccess;
  }

  bool holds(const void* pointer, std::size_t bytes) const {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const auto next = sizes_.upper_bound(address);
    return next != sizes_.begin() && address + bytes <= std::prev(next)->first + std::prev(next)->second;
  }

  std::size_t used() const { return used_; }

 private:
  std::map<std::uintptr_t, std::size_t> sizes_;
  std::size_t used_ = 0;
};

struct Memory {
  Blocks device;
  Blocks pinned;
  std::size_t capacity = static_cast<std::size_t>(internal::number_setting("MESHGRAD_CUDA_ON_HOST_MIB", 16384)) << 20;
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

}  // namespace

bool is_device_pointer(const void* pointer) { return memory().device.holds(pointer, 0); }
bool is_device_range(const void* pointer, std::size_t bytes) { return memory().device.holds(pointer, bytes); }
bool is_pinned_range(const void* pointer, std::size_t bytes) { return memory().pinned.holds(pointer, bytes); }

}  // namespace meshgrad::cuda_on_host

namespace host = meshgrad::cuda_on_host;

cudaError_t cudaMemGetInfo(std::size_t* available, std::size_t* total) {
  *total = host::memory().capacity;
  *available = *total - host::memory().device.used();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** block, std::size_t bytes) {
  ++host::counters().device_allocations;
  host::Memory& memory = host::memory();
  *block = bytes <= memory.capacity - memory.device.used() ? memory.device.allocate(bytes) : nullptr;
  return *block != nullptr ? cudaSuccess : host::record_error(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** block, std::size_t bytes, unsigned /*flags*/) {
  ++host::counters().pinned_allocations;
  *block = host::memory().pinned.allocate(bytes);
  return *block != nullptr ? cudaSuccess : host::record_error(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* block) { return host::memory().device.free(block); }
cudaError_t cudaFreeHost(void* block) { return host::memory().pinned.free(block); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  for (const void* side : {static_cast<const void*>(to), from}) {
    if (!host::is_device_range(side, bytes) && !host::is_pinned_range(side, bytes)) {
      host::misuse("cudaMemcpyAsync got a range that is neither device nor pinned memory");
    }
  }
  host::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset2DAsync(void* to, std::size_t pitch, int value, std::size_t width, std::size_t height,
                              cudaStream_t stream) {
  if (width == 0 || height == 0) return cudaSuccess;
  if (width > pitch || !host::is_device_range(to, (height - 1) * pitch + width)) {
    return host::record_error(cudaErrorInvalidValue);
  }
  host::enqueue(stream, [=] {
    for (std::size_t row = 0; row < height; ++row) std::memset(static_cast<char*>(to) + row * pitch, value, width);
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return cudaMemset2DAsync(to, bytes, value, bytes, 1, stream);
}
