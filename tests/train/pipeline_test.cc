#include <sstream>

#include "train/fixture.h"

namespace meshgrad::test {
namespace {

using pipeline::Layer;
using pipeline::make_schedule;
using pipeline::MicroBatch;
using pipeline::Pipeline;
using pipeline::PipelineOptions;
using pipeline::ScheduleKind;
using pipeline::simulate;
using pipeline::Tensors;

TEST(Schedule, IdlesExactlyAsTheFormulaSays) {
  for (int p = 2 + world_rank(); p <= 64; p += world_size()) {
    for (int v = 1; v <= 4; ++v) {
      for (const int m : v == 1 ? std::vector{1, p - 1, p, 2 * p + 1} : std::vector{p, 2 * p, 3 * p}) {
        for (const ScheduleKind kind : {ScheduleKind::k1F1B, ScheduleKind::kGPipe}) {
          const pipeline::Simulation run = simulate(make_schedule(kind, p, v, m));
          ASSERT_EQ(run.idle * v * m, run.busy * (p - 1))
              << p << " stages, " << v << " chunks, " << m << " micro-batches";
        }
      }
    }
  }
}

TEST(Schedule, Under1F1BLiveActivationsDoNotGrow) {
  for (const int m : {8, 64}) {
    EXPECT_EQ(simulate(make_schedule(ScheduleKind::k1F1B, 4, 1, m)).most_live, 4);
    EXPECT_EQ(simulate(make_schedule(ScheduleKind::k1F1B, 4, 2, m)).most_live, 11);
    EXPECT_EQ(simulate(make_schedule(ScheduleKind::kGPipe, 4, 1, m)).most_live, m);
  }
}

TEST(Schedule, IsPrintableAndChecked) {
  pipeline::Schedule schedule = make_schedule(ScheduleKind::k1F1B, 2, 1, 2);
  EXPECT_EQ((std::ostringstream() << schedule).str(), "stage 0: F0.0 F0.1 B0.0 B0.1\nstage 1: F1.0 B1.0 F1.1 B1.1");
  schedule.stages[0].pop_back();
  EXPECT_ERROR(simulate(schedule), "leaves out B0.1");
  std::swap(schedule.stages[1][0], schedule.stages[1][1]);
  EXPECT_ERROR(simulate(schedule), "deadlock");
}

TEST(Stages, ShareOutCostsWhenTheyAreGiven) {
  const DryRun two_ranks(2);
  const auto stages_of = [](int chunks, const std::vector<double>& costs, int layers = 8) {
    const Pipeline pipeline(Mesh({{"pp", 2}}), layers, {.chunks = chunks, .microbatches = 2, .layer_costs = costs});
    std::string stages;
    for (int layer = 0; layer < layers; ++layer) stages += std::to_string(pipeline.mesh_of(layer).ranks()[0]);
    return stages;
  };
  EXPECT_EQ(stages_of(1, {}), "00001111");
  EXPECT_EQ(stages_of(1, {1, 1, 1, 1, 1, 1, 1, 5}), "00000011");
  EXPECT_EQ(stages_of(2, {1, 1, 1, 1, 1, 1, 1, 5}), "00010001");
  EXPECT_EQ(stages_of(2, {0, 0, 0, 100}, 4), "0101");
  EXPECT_ERROR(stages_of(1, {1, 2}), "one for each layer");
  EXPECT_ERROR(stages_of(1, {1, NAN}, 2), "finite");
}

TEST(Stages, IdleLongerWhenTheirCostsDiffer) {
  const DryRun two_ranks(2);
  const Mesh mesh({{"pp", 2}});
  EXPECT_DOUBLE_EQ(Pipeline(mesh, 4, {.chunks = 2, .microbatches = 4}).idle_share(), 1.0 / 9);
  // The second stage works for 4 * 27 units, after the first forward and before the last backward of the first.
  EXPECT_DOUBLE_EQ(Pipeline(mesh, 2, {.microbatches = 4, .layer_costs = {1, 9}}).idle_share(), 1 - 120.0 / (2 * 111));
}

constexpr int kLayers = 5;

// Layers that pass two floats and an integer mask, and cut and rejoin a list. The last one uses the second float only
// for micro-batches of odd length, and reads the first one's table.
class Network {
 public:
  Network(const Mesh& mesh, const PipelineOptions& options) : pipeline_(mesh, kLayers, options) {
    manual_seed(5);
    parameters.push_back({"table", trainable(randn({7, 4}, pipeline_.first_mesh()))});
    for (int i = 0; i < kLayers; ++i) {
      parameters.push_back({std::to_string(i), trainable(randn({4, 4}, pipeline_.mesh_of(i)))});
      layers_.emplace_back([this, i](const Tensors& in) { return layer(i, in); });
    }
  }

  DistTensor train(const std::vector<std::int64_t>& lengths) const {
    return pipeline_.train(layers_, batches(lengths), [](const Tensors& out, const Tensors& targets) {
      return cross_entropy(out[0], targets[0], {.reduction = Reduction::kSum}) / 50;
    });
  }
  std::vector<Tensors> evaluate(const std::vector<std::int64_t>& lengths) const {
    return pipeline_.evaluate(layers_, batches(lengths));
  }

  NamedTensors parameters;

 private:
  std::vector<MicroBatch> batches(const std::vector<std::int64_t>& lengths) const {
    std::vector<MicroBatch> parts;
    for (const std::int64_t length : lengths) {
      const auto ids = [&](const Mesh& mesh) {
        Placements by_row(mesh.num_axes());
        if (mesh.has_axis("dp")) by_row[mesh.axis("dp")] = Shard(0);
        return randint(0, 7, {3, length}, mesh, by_row);
      };
      parts.push_back({{ids(pipeline_.first_mesh())}, {ids(pipeline_.last_mesh())}, 3 * std::ssize(parts)});
    }
    return parts;
  }

  Tensors layer(int i, Tensors in) const {
    for (const DistTensor& piece : in) EXPECT_EQ(piece.mesh(), pipeline_.mesh_of(i));
    const DistTensor& table = parameters[0].tensor;
    if (i == 0) {
      const DistTensor x = embedding(in[0], table);
      in = {slice(x, 2, 0, 1), slice(x, 2, 1, 4), x * 2, unsqueeze(in[0], 2)};
    }
    const DistTensor y = dropout(tanh(matmul(concat({in[1], in[0]}, 2), parameters[i + 1].tensor)), 0.2);
    if (i < kLayers - 1) {
      Tensors out = split(y, {1, 3}, 2);
      out.insert(out.end(), {sin(in[2]), in[3]});
      return out;
    }
    const DistTensor last = masked_fill(y.size(1) % 2 == 1 ? y + in[2] : y, in[3] == 0, 0);
    return {linear(last, reshard(table, y.mesh(), {}))};
  }

  Pipeline pipeline_;
  std::vector<Layer> layers_;
};

void expect_one_rank_results(const Mesh& mesh, const PipelineOptions& options) {
  const auto run = [&](const Mesh& on, const PipelineOptions& chosen) {
    const Network network(on, chosen);
    optim::SGD sgd(network.parameters, {.lr = 0.1});
    Tensors seen;
    for (std::vector<std::int64_t> lengths : {std::vector<std::int64_t>{3, 5, 2, 7}, {4, 4, 4, 4}, {3, 3, 3, 3}}) {
      lengths.resize(options.microbatches);
      sgd.zero_grad();
      seen.push_back(network.train(lengths));
      for (const NamedTensor& parameter : network.parameters) seen.push_back(grad(parameter.tensor));
      sgd.step();
    }
    for (const NamedTensor& parameter : network.parameters) seen.push_back(parameter.tensor);
    for (const Tensors& outputs : network.evaluate({2, 3, 1})) seen.push_back(outputs[0]);
    return seen;
  };
  const Tensors expected = run(Mesh::local(), {.microbatches = options.microbatches});
  const Tensors actual = run(mesh, options);
  for (std::size_t i = 0; i < expected.size(); ++i) expect_close(actual[i], expected[i], 1e-4);
}

TEST(Pipeline, FourStagesAndOneMicroBatch) { expect_one_rank_results(Mesh({{"pp", 4}}), {}); }

TEST(Pipeline, UnequalMicroBatchesUnderEachSchedule) {
  for (const ScheduleKind kind : {ScheduleKind::kGPipe, ScheduleKind::k1F1B}) {
    expect_one_rank_results(Mesh({{"pp", 4}}), {.schedule = kind, .microbatches = 3});
    expect_one_rank_results(Mesh({{"dp", 2}, {"pp", 2}}), {.schedule = kind, .chunks = 2, .microbatches = 4});
  }
}

TEST(Pipeline, TwoRanksOfTwoChunksWhileOthersLookOn) {
  expect_one_rank_results(Mesh({{"pp", 2}}, {3, 1}), {.chunks = 2, .microbatches = 4});
}

TEST(Pipeline, SeveralChunksOnOneStage) {
  expect_one_rank_results(Mesh({{"dp", 4}}), {.chunks = 3, .microbatches = 2});
}

TEST(Pipeline, AListCrossesStagesWithNoScheduler) {
  const DistTensor x = trainable(arange(0.0, 6.0, 1.0, pair(0), {Shard(0)}));
  const Tensors pieces = split(x, {2, 4});
  const DistTensor away = reshard(pieces[1], pair(2), {Shard(0)});
  EXPECT_ERROR(concat({pieces[0], away}), "reshard");
  const DistTensor joined = concat({pieces[0], reshard(away * away, pair(0), {})});
  backward(sum(joined));
  EXPECT_EQ(away.mesh(), pair(2));
  EXPECT_EQ(grad(x).dist_attr(), x.dist_attr());
  EXPECT_EQ(to_vector<float>(grad(x)), (std::vector<float>{1, 1, 4, 6, 8, 10}));
}

TEST(Pipeline, MistakesAreRefusedBeforeAnyTransfer) {
  const Mesh mesh({{"pp", 4}});
  const Pipeline stages(mesh, 4);
  const std::vector<Layer> stay(4, [](const Tensors& in) { return in; });
  const std::vector<Layer> read(4, [](const Tensors& in) { return Tensors{in[0] * item<float>(in[0])}; });
  const CommStats traffic = traffic_of([&] {
    EXPECT_ERROR(Pipeline(mesh, 3), "use at most 3 stages");
    EXPECT_ERROR(Pipeline(mesh, 9, {.chunks = 3}), "use 2 for each stage");
    EXPECT_ERROR(Pipeline(mesh, 8, {.chunks = 2, .microbatches = 7}), "use 8");
    EXPECT_ERROR(pipeline::split_rows(3, 4), "use 3");
    EXPECT_ERROR(stages.evaluate(stay, {{{ones({1}, mesh)}}}), "must be on the mesh");
    EXPECT_ERROR(stages.evaluate(read, {{{ones({1}, stages.first_mesh())}}}), "cannot read the values");
  });
  EXPECT_EQ(traffic.collectives(), 0);
}

}  // namespace
}  // namespace meshgrad::test
