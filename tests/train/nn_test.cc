#include "meshgrad/models/models.h"
#include "support/scratch.h"
#include "train/fixture.h"

namespace meshgrad::test {
namespace {

models::LanguageModel model_on(const Mesh& mesh, const models::PlanOptions& options = {}) {
  const models::LanguageModelConfig config{
      .layers = 3, .heads = 3, .width = 12, .hidden = 48, .vocab = 11, .positions = 6};
  manual_seed(1);
  return {models::make_plan(config, pipeline::Pipeline(mesh, config.layers), options), config};
}

TEST(TensorParallel, ABlockMakesTwoAllReducesEachWay) {
  const Mesh mesh({{"tp", 4}});
  const models::LanguageModel model = model_on(mesh);
  const DistTensor x = trainable(randn({2, 6, 12}, mesh));
  DistTensor y;
  const CommStats forward = traffic_of([&] { y = model.layers()[1]({x})[0]; });
  const CommStats back = traffic_of([&] { backward(y, ones_like(y)); });
  for (const CommStats& traffic : {forward, back}) {
    EXPECT_EQ(traffic.all_reduces, 2);
    EXPECT_EQ(traffic.collectives(), 2);
    EXPECT_EQ(traffic.bytes, 2 * x.numel() * 4);
  }
}

TEST(TensorParallel, ASequenceParallelBlockScattersAndGathersInstead) {
  const Mesh mesh({{"tp", 4}});
  const models::LanguageModel model = model_on(mesh, {.sequence_parallel = true});
  DistTensor y;
  const CommStats forward = traffic_of([&] { y = model.layers()[1]({randn({2, 6, 12}, mesh, {Shard(1)})})[0]; });
  EXPECT_EQ(y.placements(), Placements{Shard(1)});
  EXPECT_EQ(forward.reduce_scatters, 2);
  EXPECT_EQ(forward.all_gathers, 2);
  EXPECT_EQ(forward.collectives(), 4);
}

TEST(Module, PlainBackwardAcrossStagesNeedsNoScheduler) {
  const auto gradients_on = [](const Mesh& mesh) {
    const models::LanguageModel model = model_on(mesh);
    const DistTensor ids = randint(0, 11, {3, 6}, model.mesh());
    backward(cross_entropy(model(ids), randint(0, 11, {3, 6}, model.modules("final")[0].mesh())));
    return model.named_parameters();
  };
  const NamedTensors expected = gradients_on(Mesh::local());
  const NamedTensors staged = gradients_on(Mesh({{"pp", 2}, {"tp", 2}}));
  for (std::size_t i = 0; i < staged.size(); ++i) {
    const bool first_stage = staged[i].tensor.mesh().ranks()[0] == 0;
    if (staged[i].name.starts_with("embed") || staged[i].name.starts_with("final")) {
      EXPECT_EQ(first_stage, staged[i].name.starts_with("embed")) << staged[i].name;
    }
    EXPECT_EQ(staged[i].tensor.local().numel() > 0, first_stage == (world_rank() < 2)) << staged[i].name;
    expect_close(grad(staged[i].tensor), grad(expected[i].tensor));
  }
}

TEST(Module, ShardedParametersAreGatheredByUnitAndNoticeAnUpdate) {
  const Mesh mesh({{"dp", 4}});
  const models::LanguageModel model = model_on(mesh, {.shard_parameters = true});
  for (const auto& [name, tensor] : model.named_parameters()) EXPECT_LT(tensor.local().numel(), tensor.numel()) << name;
  const DistTensor ids = randint(0, 11, {4, 6}, mesh, {Shard(0)});
  DistTensor loss;
  // Two tables, three blocks, the last norm, and the first table again as the head.
  EXPECT_EQ(traffic_of([&] { loss = cross_entropy(model(ids), ids); }).all_gathers, 7);
  const DistTensor weight = model.modules("blocks.0.up")[0].named_parameters()[0].tensor;
  nn::assign(weight, zeros_like(weight));
  EXPECT_ERROR(backward(loss), "linear: ");
}

// On the CPU, a parameter of 2 MiB or more is gathered and reduced where it lies, in a collective of its own.
TEST(Module, LargeShardedParametersGiveTheSameGradients) {
  const auto gradients = [](const nn::Plan& plan, std::int64_t gathers) {
    manual_seed(3);
    const nn::Scope root(plan);
    const nn::Linear up(root / "block" / "up", 1101, 1027);
    const nn::Linear down(root / "block" / "down", 1027, 1101);
    Placements rows(plan.mesh.num_axes(), Replicate());
    if (!rows.empty()) rows[0] = Shard(0);
    const DistTensor x = randn({5, 1101}, plan.mesh, rows);
    for (int pass = 0; pass < 2; ++pass) {
      DistTensor loss;
      const CommStats sent = traffic_of([&] { loss = mse_loss(down(tanh(up(x))), x) * 1000; });
      EXPECT_TRUE(pass > 0 || sent.all_gathers == gathers) << sent.all_gathers << " on " << plan.mesh;
      backward(loss);
    }
    return nn::Module(root).named_parameters();
  };
  const NamedTensors expected = gradients({.mesh = Mesh::local()}, 0);
  const auto check = [&](nn::Plan plan, const std::string& axes) {
    plan.shard_parameters_over = axes;
    plan.gather_units = "block";
    // Only the second weight is cut along its first dim. The other joins the biases.
    const NamedTensors actual = gradients(plan, 2);
    for (std::size_t i = 0; i < expected.size(); ++i) expect_close(grad(actual[i].tensor), grad(expected[i].tensor));
  };
  check({.mesh = Mesh({{"dp", 4}})}, "dp");
  check({.mesh = Mesh({{"dp", 2}, {"cp", 2}})}, "dp,cp");
  check({square(), {{"*up.weight", "tp", Shard(0)}, {"*up.bias", "tp", Shard(0)}, {"*down.weight", "tp", Shard(1)}}},
        "dp");
}

TEST(Module, NamesModesAndMistakes) {
  const nn::Scope root(square());
  const nn::Module model(root);
  const nn::Linear layer(root / "a" / 1, 2, 3);
  const nn::Dropout drop(root / "drop", 0.5);
  ASSERT_EQ(layer.named_parameters().size(), 2U);
  EXPECT_EQ(model.named_parameters()[1].name, "a.1.bias");
  EXPECT_TRUE(drop.named_parameters().empty());
  const DistTensor x = ones({100}, square());
  EXPECT_EQ(item<float>(amin(drop(x))), 0);
  model.eval();
  EXPECT_EQ(item<float>(amin(drop(x))), 1);

  EXPECT_ERROR(nn::Linear(root / "a" / 1, 2, 3), "two parameters are named a.1.weight");
  EXPECT_ERROR(nn::SelfAttention(root / "b", 10, 3), "3 heads do not divide");
  EXPECT_ERROR(nn::assign(layer.bias.tensor(), x), "assign: cannot give");
  EXPECT_ERROR(nn::Linear(nn::Plan{square(), {{"wieght", "tp", Shard(0)}}}, 2, 3).named_parameters(),
               "\"wieght\" matches nothing");
  EXPECT_ERROR(nn::Linear(nn::Plan{square(), {{"bias", "tp", Shard(1)}}}, 2, 3), "the parameter bias: Shard(1)");
}

std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header + data;
}

TEST(Safetensors, ReadsMisalignedTensorsAndRefusesBrokenFiles) {
  const Scratch scratch;
  const auto open = [&](const std::string& bytes) { return SafetensorsFile(scratch.write("file", bytes)); };
  const std::string one = R"({"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_EQ(*open(safetensors(one + "}", {"\0\0\x80\x3f", 4})).read("w").data<float>(), 1);
  EXPECT_ERROR(open(safetensors(one + "}", "1234")).read("v"), "no tensor called v");
  EXPECT_ERROR(open(safetensors(one + "}", "12")), "the tensor w");
  EXPECT_ERROR(open(safetensors(one + R"(,"x":{"dtype":"U8","shape":[2],"data_offsets":[3,5]}})", "12345")),
               "overlaps");
  EXPECT_ERROR(open(safetensors(std::string(1000, '['), "")), "nests");
  EXPECT_ERROR(open(std::string(100, 'x')), "limit");
}

}  // namespace
}  // namespace meshgrad::test
