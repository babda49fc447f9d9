#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/fixture.h"
#include "meshgrad/train/checkpoint/write_file.h"

namespace meshgrad::test {
namespace {

class Exports : public InFolder {
 protected:
  std::vector<std::string> listing() const {
    std::set<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) names.insert(entry.path().filename());
    return {names.begin(), names.end()};
  }
};

LazyTensor lazy(const std::string& name, const DistTensor& x) {
  return {name, x.dtype(), x.shape(), [x] { return x; }};
}

TEST_F(Exports, ShardsAndTheirIndexReplaceWhatWasThere) {
  const std::vector tensors{lazy("a", noise({5, 7}, grid(), {Shard(1), Shard(0)})),
                            lazy("b", noise({30, 3}, grid(), {Replicate(), Shard(1)})),
                            lazy("c", noise({}, ranks_from(world_size() - 1, 1), {Replicate()})),
                            lazy("d", noise({2}, line(), {Shard(0)})), lazy("none", zeros({0, 2}, line()))};
  const auto save = [&](std::int64_t max_file_bytes) {
    barrier();
    save_sharded_safetensors(at("m.safetensors"), tensors, max_file_bytes);
    const SafetensorsFile file(at("m.safetensors"));
    for (const LazyTensor& x : tensors) EXPECT_TRUE(close(from_dense(file.read(x.name, x.shape), line()), x.make(), 0));
    return listing();
  };
  using Names = std::vector<std::string>;
  EXPECT_EQ(save(1 << 20), Names{"m.safetensors"});
  EXPECT_EQ(save(300), (Names{"m-00001-of-00003.safetensors", "m-00002-of-00003.safetensors",
                              "m-00003-of-00003.safetensors", "m.safetensors.index.json"}));
  const auto index = nlohmann::json::parse(contents(at("m.safetensors.index.json")));
  EXPECT_EQ(index.at("metadata").at("total_size"), 8 * (35 + 90 + 1 + 2));
  EXPECT_EQ(save(1000).size(), 3U);
  EXPECT_EQ(save(1 << 20), Names{"m.safetensors"});
  EXPECT_ERROR(SafetensorsFile(at("m.safetensors")).read("a", {5, 6}), "a is float64[5,7], not of shape [5,6]");
}

TEST_F(Exports, ARankHoldsItsShardAndABoundedBuffer) {
  if (world_size() == 1) GTEST_SKIP() << "one rank holds everything";
  const Shape shape{5, 1 << 22};  // 80 MiB
  const auto make = [&] {
    DistTensor x = zeros(shape, line(), {Shard(1)});
    x.local().data<float>()[x.local().numel() - 1] = static_cast<float>(world_rank() + 1);
    return x;
  };
  reset_peak_memory(Device::kCpu);
  const std::int64_t before = memory_stats(Device::kCpu).peak_bytes;
  save_sharded_safetensors(at("m"), {{"a", DType::kFloat32, shape, make}, {"b", DType::kFloat32, shape, make}});
  EXPECT_LE(memory_stats(Device::kCpu).peak_bytes - before, 4 * shape.numel() / world_size() + (33 << 20));
  const DenseTensor b = SafetensorsFile(at("m")).read("b");
  for (int rank = 1; rank <= world_size(); ++rank)
    EXPECT_EQ(b.data<float>()[4 * shape[1] + rank * shape[1] / world_size() - 1], rank);
}

// With a folder for each rank, a second writer would fail, or leave a file of its own.
TEST_F(Exports, OneRankWritesAFile) {
  const fs::path home = fs::current_path();
  const std::string own = at(std::to_string(world_rank()));
  fs::create_directory(own);
  fs::current_path(own);
  const DistTensor x = noise({3, 9}, line(), {Shard(1)});
  EXPECT_NO_THROW(save_safetensors("x", {{"x", x}}));
  fs::current_path(home);
  EXPECT_EQ(fs::is_empty(own), world_rank() != 0);
  EXPECT_TRUE(close(from_dense(SafetensorsFile(at("0/x")).read("x"), line()), x, 0));
}

TEST_F(Exports, AFailureLeavesTheOldFile) {
  write_file(at("m"), "old");
  LazyTensor wrong = lazy("a", ones({2}, line()));
  wrong.shape = {3};
  EXPECT_ERROR(save_sharded_safetensors(at("m"), {wrong}), "a was declared as float32[3], but is float32[2]");
  EXPECT_ERROR(save_sharded_safetensors(at("m"), {wrong, wrong}), "two tensors are named a");
  EXPECT_ERROR(save_sharded_safetensors(at("m"), {lazy("p", addends({1}, line()))}), "Partial");
  once([&] { EXPECT_EQ(listing(), std::vector<std::string>{"m"}); });

  const DenseTensor mapped = map_file(at("m"));
  barrier();  // rank 0 writes without waiting for the others
  write_file(at("m"), "");
  EXPECT_EQ(std::string(static_cast<const char*>(mapped.raw_data()), 3), "old");
  EXPECT_EQ(contents(at("m")), "");
}

}  // namespace
}  // namespace meshgrad::test
