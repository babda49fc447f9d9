#include "support/dist_tensors.h"
#include "support/errors.h"
#include "support/scratch.h"

namespace meshgrad::test {
namespace {

struct Needs {
  std::int64_t collectives;
  std::int64_t bytes;
  std::int64_t peak;

  bool operator==(const Needs&) const = default;
};

Needs train_a_step(Device device = Device::kCpu) {
  const DefaultDevice scope(device);
  const std::int64_t live_before = memory_stats(device).live_bytes;
  const DistTensor weight = leaf(randn({301, 64}, line(), {Shard(1)}));
  const DistTensor x = from_vector(std::vector<float>(7 * 64, 1), {7, 64}, line(), {Shard(0)});
  optim::AdamW optimizer({{.parameters = {{"weight", weight}}}}, {.step = {.max_grad_norm = 1}});
  reset_peak_memory(device);
  const CommStats traffic = communication_of([&] {
    backward(sum(softmax(linear(x, weight), 1)));
    optimizer.step();
  });
  return {traffic.collectives(), traffic.bytes, memory_stats(device).peak_bytes - live_before};
}

TEST(DryRun, NeedsWhatTheRealRankNeeds) {
  const Needs real = train_a_step();
  EXPECT_EQ(real.collectives > 0, world_size() > 1);
  const DryRun dry_run(world_size(), world_rank());
  EXPECT_EQ(train_a_step(), real);
}

TEST(DryRun, PlansForAGpuWithoutOne) {
  const DryRun dry_run(4, 3);
  const Needs on_gpu = train_a_step(Device::kCuda);
  EXPECT_EQ(on_gpu.bytes, train_a_step().bytes);
  EXPECT_GT(on_gpu.peak, 301 * 16 * 4);
}

TEST(DryRun, PlaysAnyRankOfAHugeJobAndThenEnds) {
  const int ranks = world_size();
  {
    const DryRun dry_run(1000, 999);
    EXPECT_EQ(world_rank(), 999);
    const std::int64_t before = memory_stats(Device::kCpu).live_bytes;
    const DistTensor x = ones({1 << 20, 1 << 28}, line(), {Shard(0)});
    EXPECT_EQ(x.local().shape(), Shape({625, 1 << 28}));
    EXPECT_EQ(memory_stats(Device::kCpu).live_bytes - before, 2500L << 28);
    EXPECT_EQ(item<float>(sum(x)), 0);
    EXPECT_ERROR(x + ones({3}, line()), "add");
    barrier();
  }
  EXPECT_FALSE(is_dry_run());
  EXPECT_EQ(item<float>(sum(ones({5}, line(), {Shard(0)}))), 5);
  EXPECT_EQ(world_size(), ranks);
}

TEST(DryRun, LeavesTheRandomStateAlone) {
  manual_seed(5);
  {
    const DryRun dry_run(2);
    rand({3}, line());
    EXPECT_EQ(random_state().seed, 5);
    EXPECT_EQ(random_state().draws, 1);
  }
  EXPECT_EQ(random_state().draws, 0);
}

TEST(DryRun, ItsTensorsAreRefusedAfterIt) {
  DistTensor whole;
  DistTensor split;
  {
    const DryRun dry_run(2);
    whole = ones({4}, line());
    split = ones({4}, line(), {Shard(0)});
    EXPECT_ERROR(whole.local().data<float>(), "has no data");
  }
  EXPECT_ERROR(whole * whole, "made in a DryRun");
  EXPECT_ERROR(whole.local().clone(), "made in a DryRun");
  EXPECT_ERROR(reshard(split, {Replicate()}), "made in a DryRun");
}

TEST(DryRun, RefusesWhatItCannotPlay) {
  EXPECT_ERROR(DryRun(0), "plans for 1 to");
  EXPECT_ERROR(DryRun(4, 4), "has no rank 4");
  const DryRun dry_run(2);
  EXPECT_ERROR(DryRun(2), "already in progress");
  EXPECT_ERROR(from_local(ones({2}, Mesh::local()), line(), {Shard(0)}), "give it the whole shape");
  EXPECT_ERROR(std::ignore = to_dlpack(ones({2}, line())), "has no data");
  const Scratch scratch;
  const NamedTensors tensors{{"x", ones({2}, line())}};
  EXPECT_ERROR(Checkpoints(scratch.path("run")).save({tensors}), "neither save nor load");
  EXPECT_ERROR(save_safetensors(scratch.path("file"), tensors), "neither save nor load");
  EXPECT_TRUE(std::filesystem::is_empty(scratch.folder()));
}

}  // namespace
}  // namespace meshgrad::test
