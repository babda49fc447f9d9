#include "meshgrad/runtime/dense_tensor.h"

#include <cmath>

#include "meshgrad/runtime/memory.h"
#include "support/errors.h"

namespace meshgrad {
namespace {

template <class Half>
void expect_round_trips_and_ties_to_even(unsigned infinity) {
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const auto low = std::bit_cast<Half>(static_cast<std::uint16_t>(bits));
    const auto high = std::bit_cast<Half>(static_cast<std::uint16_t>(bits + 1));
    ASSERT_EQ(Half(static_cast<float>(low)).bits, bits);
    ASSERT_EQ(Half(-static_cast<float>(low)).bits, bits | 0x8000U);
    if (bits + 1 < infinity) {
      ASSERT_EQ(Half(low + (high - low) / 2).bits, bits + bits % 2);
    }
  }
  EXPECT_EQ(Half(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(NAN))));
}

TEST(Half, RoundsToNearestEven) {
  expect_round_trips_and_ties_to_even<Float16>(0x7c00);
  expect_round_trips_and_ties_to_even<BFloat16>(0x7f80);
  EXPECT_EQ(Float16(1.0F).bits, 0x3c00);
  EXPECT_EQ(Float16(65519.0F), 65504.0F);
  EXPECT_EQ(Float16(65520.0F), INFINITY);
}

TEST(DenseTensor, ViewsShareMemoryAndStayInside) {
  const DenseTensor whole = DenseTensor::empty({2, 3}, DType::kInt32);
  EXPECT_EQ(whole.view({2}, 4).data<int>(), whole.data<int>() + 4);
  EXPECT_ERROR(whole.view({3}, 4), "does not fit");
  EXPECT_ERROR(whole.data<float>(), "asked for float32");
}

TEST(DenseTensor, RefusesImpossibleShapes) {
  EXPECT_ERROR(DenseTensor::empty({2, -1}, DType::kBool), "negative");
  EXPECT_ERROR(DenseTensor::empty({1L << 40, 1L << 40}, DType::kBool), "more than 2^56");
  EXPECT_ERROR(DenseTensor::empty({1L << 55}, DType::kBool), "out of host memory");
  EXPECT_ERROR(Shape::filled(9, 1), "at most 8 dims");
}

TEST(Memory, CountsLiveBytesAndReusesBlocks) {
  const std::int64_t before = memory_stats(Device::kCpu).live_bytes;
  reset_peak_memory(Device::kCpu);
  const void* first = DenseTensor::empty({1 << 20}, DType::kFloat32).raw_data();
  EXPECT_EQ(memory_stats(Device::kCpu).live_bytes, before);
  EXPECT_EQ(memory_stats(Device::kCpu).peak_bytes, before + (4 << 20));
  EXPECT_EQ(DenseTensor::empty({(1 << 20) - 5}, DType::kInt32).raw_data(), first);
  empty_cache(Device::kCpu);
  EXPECT_EQ(memory_stats(Device::kCpu).cached_bytes, 0);
}

}  // namespace
}  // namespace meshgrad
