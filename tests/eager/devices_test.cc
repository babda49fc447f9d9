// What only a second device shows. The values of ops on CUDA are checked by replay_cases.
#include <dlpack/dlpack.h>

#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

class Cuda : public testing::Test {
  void SetUp() override {
    if (!cuda_is_available()) GTEST_SKIP() << "there is no CUDA device";
  }
};

TEST_F(Cuda, GradientsFollowATensorBackToItsDevice) {
  const DistTensor x = leaf(tensor({1, 2, 3}, {3}, line(), {Shard(0)}));
  const DistTensor moved = to(x, Device::kCuda);
  backward(sum(moved * moved));
  EXPECT_EQ(grad(x).device(), Device::kCpu);
  EXPECT_EQ(values(grad(x)), (Numbers{2, 4, 6}));
  EXPECT_ERROR(x + moved, "input 1 is on cuda");
}

TEST_F(Cuda, DrawsTheSameBitsAsTheCpu) {
  const auto draws = [](Device device) {
    const DefaultDevice scope(device);
    manual_seed(9);
    return values(dropout(rand({6, 10}, line(), {Shard(1)}), 0.5) + randint(0, 9, {6, 10}, line(), {Shard(0)}));
  };
  EXPECT_EQ(draws(Device::kCuda), draws(Device::kCpu));
}

TEST_F(Cuda, AFusedLookupNamesAHostTableOrABadId) {
  const DistTensor host_table = ones({3, 4}, line());
  const DefaultDevice cuda(Device::kCuda);
  const DistTensor ids = from_vector<int>({0, 1}, {2}, line());
  const DistTensor table = ones({3, 4}, line());
  const DistTensor scale = ones({4}, line());
  EXPECT_ERROR(fused_embedding_eltwise_layernorm({ids, ids}, {table, host_table}, scale, scale), "tables[1] is on cpu");
  EXPECT_ERROR(values(fused_embedding_eltwise_layernorm({ids, ids - 1}, {table, table}, scale, scale)), "ids[1]");
}

TEST_F(Cuda, SharesMemoryThroughDLPack) {
  const DistTensor x = to(tensor({1, 2, 3}, {3}, line()), Device::kCuda);
  DLManagedTensorVersioned* exported = to_dlpack(x);
  EXPECT_EQ(exported->dl_tensor.device.device_type, kDLCUDA);
  ++exported->dl_tensor.device.device_id;
  EXPECT_ERROR(from_dlpack(exported), "but this rank uses GPU");
  --exported->dl_tensor.device.device_id;
  const DistTensor imported = from_dlpack(exported);
  EXPECT_EQ(imported.local().raw_data(), x.local().raw_data());
  EXPECT_EQ(values(imported * 2), (Numbers{2, 4, 6}));
}

TEST_F(Cuda, CheckOpRunsOnTheInputsDevice) {
  check_op([](const TensorList& in) { return softmax(in[0], 1) * in[1]; },
           {to(noise({3, 2}, line()), Device::kCuda), to(noise({2}, line()), Device::kCuda)});
}

}  // namespace
}  // namespace meshgrad::test
