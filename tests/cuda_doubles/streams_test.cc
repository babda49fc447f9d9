// The doubles must expose races between streams. Each bug is shown beside the code that cures it.
#include <gtest/gtest.h>

#include "cuda_on_host/device.h"
#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/cuda/wait.h"

namespace meshgrad::cuda {
namespace {

using cuda_on_host::Order;

class Streams : public testing::Test {
 protected:
  void TearDown() override {
    synchronize(Device::kCuda);
    cuda_on_host::set_order(Order::kOthersLast);
  }

  static DenseTensor new_byte(int value) {
    DenseTensor byte = DenseTensor::empty({1}, DType::kUInt8, Device::kCuda);
    write(byte, value, compute_stream());
    synchronize(Device::kCuda);
    return byte;
  }
  static void write(const DenseTensor& byte, int value, cudaStream_t stream) {
    check(cudaMemsetAsync(byte.raw_data(), value, 1, stream), "cudaMemsetAsync");
  }
  static int read(const DenseTensor& byte) { return *byte.to(Device::kCpu).data<std::uint8_t>(); }
};

TEST_F(Streams, AMissingEventWaitReadsStaleData) {
  for (const bool waits : {false, true}) {
    const DenseTensor byte = new_byte(1);
    write(byte, 2, communication_stream());
    if (waits) Event(communication_stream()).hold_back(compute_stream());
    EXPECT_EQ(read(byte), waits ? 2 : 1);
  }
}

TEST_F(Streams, AWriteThatOvertakesAReadShowsWhenOthersRunFirst) {
  cuda_on_host::set_order(Order::kOthersFirst);
  for (const bool waits : {false, true}) {
    const DenseTensor byte = new_byte(1);
    const DenseTensor copy = byte.clone();
    if (waits) Event(compute_stream()).hold_back(communication_stream());
    write(byte, 2, communication_stream());
    EXPECT_EQ(read(copy), waits ? 1 : 2);
  }
}

TEST_F(Streams, MemoryFreedUnderAnotherStreamIsOverwritten) {
  for (const bool held : {false, true}) {
    const DenseTensor out = new_byte(0);
    DenseTensor in = new_byte(1);
    check(cudaMemcpyAsync(out.raw_data(), in.raw_data(), 1, cudaMemcpyDefault, communication_stream()), "copy");
    if (!held) in = {};
    write(DenseTensor::empty({1}, DType::kUInt8, Device::kCuda), 2, compute_stream());
    Event(communication_stream()).hold_back(compute_stream());
    EXPECT_EQ(read(out), held ? 1 : 2);
  }
}

TEST_F(Streams, PageableMemoryInACopyIsCaught) {
  const DenseTensor byte = new_byte(1);
  char host = 0;
  EXPECT_DEATH(std::ignore = cudaMemcpyAsync(&host, byte.raw_data(), 1, cudaMemcpyDefault, compute_stream()),
               "neither device nor pinned");
}

}  // namespace
}  // namespace meshgrad::cuda
