// Times lm/decode/DTYPE: one of 64 greedy tokens that follow a prompt of 4, with weights of that dtype.
//
//   bench_decode MODEL_DIR [NAME_PREFIX...]
#include <meshgrad/models/models.h>

#include "timing.h"

namespace bench {
namespace {

constexpr int kNewTokens = 64;

Step decode(const std::string& folder, mg::DType dtype) {
  const mg::models::LanguageModelConfig config = mg::models::read_config(folder);
  const mg::Mesh mesh({{"tp", mg::world_size()}});
  const mg::models::LanguageModel model(make_plan(config, mesh, {.dtype = dtype, .for_inference = true}), config);
  model.eval();
  return [=] { generate(model, {11, 222, 33, 4}, {.max_new_tokens = kNewTokens}); };
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const meshgrad::Runtime runtime(argc, argv);
  if (argc < 2) throw meshgrad::Error("usage: bench_decode MODEL_DIR [NAME_PREFIX...]");
  const meshgrad::DefaultDevice device(meshgrad::Device::kCpu);
  std::vector<bench::Workload> all;
  for (const std::string dtype : {"float32", "bfloat16"}) {
    all.push_back({"lm/decode/" + dtype, [=] { return bench::decode(argv[1], meshgrad::parse_dtype(dtype)); }, 3,
                   bench::kNewTokens});
  }
  bench::run(all, {argv + 2, argv + argc});
}
