#include "planning/machines.h"
#include "support/errors.h"
#include "support/scratch.h"

namespace meshgrad::test {
namespace {

using planning::Step;

// A product of 2 x 10^6 operations, and an all-reduce of 4,000 bytes that nothing overlaps.
Step product_and_sum(const Mesh& mesh) {
  const DistTensor x = ones({100, 100}, mesh);
  const DistTensor terms = from_local(ones({1000}, Mesh::local()), mesh, {Partial()}, {1000});
  return [=] {
    matmul(x, x);
    reshard(terms, {Replicate()}).local();
  };
}

TEST(Forecast, AddsArithmeticAndExposedTransfers) {
  const auto build = [] { return product_and_sum(Mesh({{"dp", 4}})); };
  const planning::Forecast result = planning::forecast(round_machine(1e6), {{"dp", 4}}, build);
  ASSERT_EQ(result.ranks.size(), 4);
  EXPECT_NEAR(result.seconds, 8e-3, 1e-9);
  for (const planning::RankForecast& rank : result.ranks) {
    EXPECT_NEAR(rank.compute_seconds, 2e-3, 1e-9);
    EXPECT_NEAR(rank.exposed_seconds, 6e-3, 1e-9);
    EXPECT_NEAR(rank.idle_seconds, 0, 1e-9);
    EXPECT_EQ(rank.communicated.wire_bytes, 6000);
    EXPECT_EQ(rank.peak_bytes, 84000);
  }
}

TEST(Forecast, UsesTheLinkBetweenHostsOnlyForGroupsThatSpanThem) {
  planning::Machine machine = round_machine();
  machine.between_hosts = link_of(1e6);
  machine.ranks_per_host = 2;
  const auto seconds_on = [&](int ranks) {
    return planning::forecast(machine, {{"dp", ranks}}, [=] { return product_and_sum(Mesh({{"dp", ranks}})); }).seconds;
  };
  EXPECT_NEAR(seconds_on(2), 2e-3, 1e-9);
  // Each host sends 4,000 bytes, and its two ranks share that.
  EXPECT_NEAR(seconds_on(4), 4e-3, 1e-9);
}

TEST(Forecast, HidesATransferBehindComputeAsFarAsTheLinkAllows) {
  const auto build = []() -> Step {
    const Mesh mesh({{"dp", 2}});
    const DistTensor x = ones({100, 100}, Mesh::local());
    return [=] {
      const DistTensor arriving = shift(ones({250}, Mesh::local()), mesh, 1);
      matmul(x, x);
      arriving.local();
    };
  };
  EXPECT_NEAR(planning::forecast(round_machine(1e6, 1), {{"dp", 2}}, build).seconds, 2e-3, 1e-9);
  EXPECT_NEAR(planning::forecast(round_machine(1e6, 0), {{"dp", 2}}, build).seconds, 3e-3, 1e-9);
  planning::Machine machine = round_machine(1e6, 1);
  machine.within_host->background_seconds = 5e-4;
  EXPECT_NEAR(planning::forecast(machine, {{"dp", 2}}, build).seconds, 2.5e-3, 1e-9);
  const auto waits_at_once = [] { return product_and_sum(Mesh({{"dp", 2}})); };
  EXPECT_NEAR(planning::forecast(machine, {{"dp", 2}}, waits_at_once).seconds, 6e-3, 1e-9);
}

TEST(Forecast, ChargesAConvolutionForItsArithmetic) {
  const auto build = []() -> Step {
    return
        [x = ones({1, 10, 12, 12}, Mesh::local()), weight = ones({50, 10, 3, 3}, Mesh::local())] { conv2d(x, weight); };
  };
  EXPECT_NEAR(planning::forecast(round_machine(), {{"dp", 1}}, build).seconds, 2 * 100 * 4500 * 1e-9, 1e-9);
}

TEST(Forecast, APipelineIdlesAsItsScheduleSays) {
  constexpr int kStages = 4;
  constexpr int kMicrobatches = 6;
  const auto build = []() -> Step {
    const pipeline::Pipeline stages(Mesh({{"pp", kStages}}), kStages, {.microbatches = kMicrobatches});
    std::vector<pipeline::Layer> layers;
    for (int layer = 0; layer < kStages; ++layer) {
      const DistTensor weight = ones({100, 100}, stages.mesh_of(layer));
      weight.set_requires_grad(true);
      layers.emplace_back([weight](const pipeline::Tensors& in) { return pipeline::Tensors{linear(in[0], weight)}; });
    }
    return [=] {
      const DistTensor x = ones({100, 100}, stages.first_mesh());
      x.set_requires_grad(true);
      stages.train(layers, std::vector<pipeline::MicroBatch>(kMicrobatches, {{x}, {}}),
                   [](const pipeline::Tensors& out, const pipeline::Tensors&) { return sum(out[0]); });
    };
  };
  const planning::Forecast result = planning::forecast(round_machine(), {{"pp", kStages}}, build);
  EXPECT_NEAR(result.seconds, (kMicrobatches + kStages - 1) * 6e-3, 1e-9);
  EXPECT_NEAR(result.busiest().idle_seconds, (kStages - 1) * 6e-3, 1e-9);
}

struct ReadsItsMemory {
  static constexpr std::string_view kName = "reads_its_memory";
  static Rule rule(Specs in) { return Rule(in).output(in[0].dtype(), in[0].shape()); }
  void run(const Launch& launch) const {
    *static_cast<float*>(launch.out(0).raw_data()) = *static_cast<const float*>(launch.in(0).raw_data());
  }
};

TEST(Forecast, ChargesWhatStatesNoArithmeticForItsBytes) {
  planning::Machine machine = round_machine();
  machine.kernels["other"][DType::kFloat32].bytes = 1e6;
  const auto seconds_of = [&](DistTensor (*op)(const DistTensor&)) {
    const auto build = [=]() -> Step { return [op, x = ones({250}, Mesh::local())] { op(x); }; };
    return planning::forecast(machine, {{"dp", 1}}, build).seconds;
  };
  const auto own_op = [](const DistTensor& x) { return apply(ReadsItsMemory{}, x); };
  EXPECT_NEAR(seconds_of([](const DistTensor& x) { return sin(x); }), 2e-3, 1e-9);
  EXPECT_NEAR(seconds_of(own_op), 2e-3, 1e-9);
  register_arithmetic("reads_its_memory", [](const Launch& launch) { return 1e5 * launch.in(0).numel(); });
  EXPECT_NEAR(seconds_of(own_op), 25e-3, 1e-9);
  register_arithmetic("reads_its_memory", {});
}

TEST(Forecast, RefusesWhatItCannotPlay) {
  const auto nothing = [] { return Step(); };
  EXPECT_ERROR(planning::forecast(round_machine(), {{"dp", 2}}, nothing), "empty function");
  EXPECT_ERROR(planning::forecast({}, {{"dp", 2}}, nothing), "\"other\"");
  EXPECT_ERROR(planning::forecast(round_machine(), {{"dp", 0}}, nothing), "1 to");
  const auto only_one_rank_sums = []() -> Step {
    const Step step = product_and_sum(Mesh({{"dp", 2}}));
    return world_rank() == 0 ? step : [] {};
  };
  EXPECT_ERROR(planning::forecast(round_machine(), {{"dp", 2}}, only_one_rank_sums), "wait for ever");
  const DryRun dry_run(2);
  EXPECT_ERROR(planning::forecast(round_machine(), {{"dp", 2}}, nothing), "inside a DryRun");
}

TEST(MachineFile, KeepsEveryFigure) {
  const Scratch scratch;
  planning::Machine machine = planning::read_machine("h100");
  EXPECT_EQ(describe(machine, 1024), "h100 (unmeasured; 128 hosts of 8)");
  machine.between_hosts->background_seconds = 1e-5;
  machine.name = "a \"quoted\" café";
  planning::save_machine(scratch.path("machine"), machine);
  EXPECT_EQ(planning::read_machine(scratch.path("machine")), machine);
}

TEST(MachineFile, FormatVersion1StillLoads) {
  const planning::Machine machine =
      planning::read_machine(std::getenv("MESHGRAD_TEST_DATA") + std::string("/machine_v1.json"));
  EXPECT_EQ(describe(machine, 2), "AMD EPYC (measured; 2 hosts of 1)");
  EXPECT_EQ(machine.memory_bytes, 22'746'182'859);
  EXPECT_EQ(machine.kernels.at("matmul").at(DType::kFloat32).flops, 1.9e11);
  EXPECT_EQ(machine.within_host.value().exchange, 3.5e10);
  EXPECT_EQ(machine.between_hosts.value().background_seconds, 7.1e-5);
}

TEST(MachineFile, ABadOneIsRefusedByName) {
  const Scratch scratch;
  planning::save_machine(scratch.path("good"), planning::read_machine("h100"));
  const auto read_with = [&](const std::string& before, const std::string& after) {
    std::string text = read_file(scratch.path("good"));
    planning::read_machine(scratch.write("bad", text.replace(text.find(before), before.size(), after)));
  };
  EXPECT_ERROR(read_with("\"latency\"", "\"latancy\""), "in between_hosts, it has the unknown key \"latancy\"");
  EXPECT_ERROR(read_with("\"overlap\": 0.9", "\"overlap\": \"90%\""), "overlap must be a number");
  EXPECT_ERROR(read_with("\"bfloat16\"", "\"flops\""), "in kernels.attention, ");
  EXPECT_ERROR(read_with("\"matmul\"", "\"matmull\""), "matmull");
  EXPECT_ERROR(read_with("\"overlap\": 0.9", "\"overlap\": 9"), "overlap");
  EXPECT_ERROR(read_with("\"ranks_per_host\": 8", "\"ranks_per_host\": 0"), "ranks_per_host");
  EXPECT_ERROR(read_with("\"format\": 1", "\"format\": 2"), "format");
  EXPECT_ERROR(read_with("\"flops\": ", "\"flops\": 0, \"values\": "), "rate of flops is 0");
  EXPECT_ERROR(read_with("76000000000", "1.5"), "memory_bytes");
  read_with("76000000000", "8e10");
  EXPECT_EQ(planning::read_machine(scratch.path("bad")).memory_bytes, 80'000'000'000);
  EXPECT_ERROR(read_with("{", "["), "cannot read the machine");
  EXPECT_ERROR(planning::read_machine(scratch.path("absent")), "bench_machine --out");
}

TEST(Together, MeasuringGivesEveryRankOneMachineAndDrawsNothing) {
  const RandomState before = random_state();
  const planning::Machine machine = planning::measure_machine({.dtypes = {}, .rounds = 1});
  EXPECT_EQ(random_state(), before);
  EXPECT_TRUE(machine.is_measured);
  EXPECT_EQ(machine.ranks_per_host, world_size());
  EXPECT_TRUE(machine.within_host);
  EXPECT_FALSE(machine.between_hosts);
  const Mesh mesh({{"dp", world_size()}});
  const auto build = [&] { return product_and_sum(Mesh(mesh.axes())); };
  const double seconds = planning::forecast(machine, mesh.axes(), build).seconds;
  EXPECT_GT(seconds, 0);
  check_same("the forecast", std::to_string(seconds * 1e9));
}

}  // namespace
}  // namespace meshgrad::test
