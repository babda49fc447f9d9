#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "support/dist_tensors.h"

namespace meshgrad::test {
namespace {

double resident_megabytes() {
  std::int64_t total = 0;
  std::int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return static_cast<double>(resident * getpagesize()) * 0x1p-20;
}

TEST(Memory, IsFlatOverTenThousandStepsOfChangingLength) {
  const nn::Plan plan{.mesh = line()};
  const nn::Scope scope(plan);
  const nn::Embedding tokens(scope / "tokens", 32, 8);
  const nn::SelfAttention attention(scope / "attention", 8, 1);
  const nn::Linear head(scope / "head", tokens.weight);
  optim::AdamW optimizer({{.parameters = tokens.named_parameters()}, {.parameters = attention.named_parameters()}}, {});
  // So many shapes that the caches of plans and specs keep turning over.
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every rank needs the same lengths
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      const Shape shape{1 + static_cast<std::int64_t>(random() % 24), 1 + static_cast<std::int64_t>(random() % 24)};
      const DistTensor ids = randint(0, 32, shape, line(), {Shard(0)});
      backward(cross_entropy(head(attention(tokens(ids))), ids));
      optimizer.step();
      optimizer.zero_grad();
    }
  };
  train(3000);
  const std::int64_t live = memory_stats(Device::kCpu).live_bytes;
  const double resident = resident_megabytes();
  train(7000);
  EXPECT_EQ(memory_stats(Device::kCpu).live_bytes, live);
  EXPECT_LT(resident_megabytes(), resident + 3);
  RecordProperty("resident_megabytes", std::to_string(resident) + " then " + std::to_string(resident_megabytes()));
}

TEST(Memory, GrowsInProportionToTheTape) {
  const DistTensor x = leaf(noise({8, 8}, line()));
  const auto heap_for = [&](int ops) {
    empty_cache(Device::kCpu);
    const auto before = static_cast<double>(mallinfo2().uordblks);
    DistTensor h = x;
    for (int i = 0; i < ops; ++i) h = h * x;
    return static_cast<double>(mallinfo2().uordblks) - before;
  };
  const double shorter = heap_for(100'000);
  const double ratio = heap_for(1'000'000) / shorter;
  EXPECT_NEAR(ratio, 10, 2);
  RecordProperty("ratio", std::to_string(ratio));
}

}  // namespace
}  // namespace meshgrad::test
