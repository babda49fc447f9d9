#pragma once

#include <cstdint>
#include <iosfwd>

namespace meshgrad {

// Where a tensor's memory is. Each rank has at most one GPU, chosen by its position on its host.
enum class Device : std::uint8_t { kCpu, kCuda };

// Whether this rank can use a GPU.
bool cuda_is_available();

// Waits until all work queued on the device has run.
void synchronize(Device device);

// The device of new tensors that name none: the CPU, outside any DefaultDevice scope.
Device default_device();

class DefaultDevice {
 public:
  explicit DefaultDevice(Device device);
  DefaultDevice(const DefaultDevice&) = delete;
  DefaultDevice& operator=(const DefaultDevice&) = delete;
  ~DefaultDevice();

 private:
  Device previous_;
};

// Prints "cpu" or "cuda".
std::ostream& operator<<(std::ostream& out, Device device);

}  // namespace meshgrad
