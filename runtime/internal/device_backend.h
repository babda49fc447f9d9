#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "meshgrad/runtime/device.h"

namespace meshgrad::internal {

class Communicator;
class Transport;

// What a Trace needs from a GPU.
class DeviceTimeline {
 public:
  virtual ~DeviceTimeline() = default;

  // For the vendor's profilers.
  virtual void push_range(const char* name) = 0;
  virtual void pop_range() noexcept = 0;

  // Marks this point in the queued work, and returns the mark's number. An error is left for `take_ages`.
  virtual int mark() noexcept = 0;
  // Waits for the work, and returns how many seconds ago the GPU passed each mark. Numbers then start from 0 again.
  virtual std::vector<double> take_ages() = 0;
};

// The CUDA back end's services, apart from its kernels, which register themselves when its library is loaded. All work
// is ordered on one compute stream.
class DeviceBackend {
 public:
  virtual ~DeviceBackend() = default;

  // `bytes` is positive, and is given again to `free`.
  virtual void* allocate(std::int64_t bytes) = 0;
  virtual void free(void* data, std::int64_t bytes) noexcept = 0;
  virtual std::int64_t cached_bytes() const = 0;
  virtual void empty_cache() = 0;

  // Host memory may be read or reused as soon as this returns. A copy to the host throws any error in the data that
  // kernels have flagged.
  virtual void copy(void* to, Device to_device, const void* from, Device from_device, std::int64_t bytes) = 0;
  virtual void synchronize() = 0;
  // Only waits: an error in the data is left for the next read.
  virtual void finish_queued_work() = 0;
  // CUDA's number for this rank's GPU.
  virtual int device_index() const = 0;

  // Collective over `group`, whose transport for the CPU is ready.
  virtual std::unique_ptr<Transport> make_transport(Communicator& group) = 0;
  virtual std::unique_ptr<DeviceTimeline> make_timeline() = 0;
};

// Loads the back end's library on first use: the one that MESHGRAD_CUDA_LIBRARY names, or else libmeshgrad_cuda.so
// beside this library. Null if there is none, or no GPU.
DeviceBackend* find_cuda_backend();

// The same, but its absence is an error that says "no CUDA device" and why.
DeviceBackend& cuda_backend();

}  // namespace meshgrad::internal

// The back end's entry point. It throws an Error if there is no usable GPU.
extern "C" meshgrad::internal::DeviceBackend* meshgrad_open_cuda_backend();
