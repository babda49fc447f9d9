#include <algorithm>
#include <cmath>
#include <sstream>

#include "planning/machines.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

using planning::Candidate;

constexpr int kWidth = 64;

// Two square layers, under data and tensor parallelism and either level of ZeRO.
planning::BuildStep two_layers(std::int64_t rows) {
  return [rows](const Candidate& candidate) -> planning::Step {
    const Mesh mesh(candidate.mesh);
    const nn::Scope scope(nn::Plan{.mesh = mesh,
                                   .placements = {{"up.weight", "tp", Shard(0)}, {"down.weight", "tp", Shard(1)}},
                                   .shard_parameters_over = candidate.zero == 3 ? "dp" : ""});
    const nn::Linear up(scope / "up", kWidth, kWidth, {.bias = false});
    const nn::Linear down(scope / "down", kWidth, kWidth, {.bias = false});
    const auto optimizer =
        std::make_shared<optim::AdamW>(nn::Module(scope).named_parameters(),
                                       optim::AdamWOptions{.step = {.shard_axis = candidate.zero == 1 ? "dp" : ""}});
    return [=] {
      const int parts = candidate.pipeline.microbatches;
      for (int part = 0; part < parts; ++part) {
        const DeferGradReduction defer(part + 1 < parts);
        backward(sum(down(gelu(up(ones({rows / parts, kWidth}, mesh, placements_by_axis(mesh, {{"dp", Shard(0)}})))))));
      }
      optimizer->step();
      optimizer->zero_grad();
    };
  };
}

planning::SearchOptions over_two_axes(int ranks, std::int64_t rows) {
  return {
      .ranks = ranks, .axes = {{"dp", INT_MAX}, {"tp", kWidth}}, .batch = rows, .zero = {0, 1, 3}, .microbatches = {}};
}

template <class T>
std::string printed(const T& value) {
  return (std::ostringstream() << value).str();
}

TEST(Search, SendsWhicheverIsSmallerOfGradientsAndActivations) {
  const planning::Machine machine = round_machine(1e6, 0);
  EXPECT_EQ(printed(search(machine, over_two_axes(2, 1024), two_layers(1024)).choice()), "dp:2");
  const planning::SearchResult few_rows = search(machine, over_two_axes(2, 4), two_layers(4));
  EXPECT_EQ(printed(few_rows.choice()), "tp:2");
  EXPECT_TRUE(std::ranges::is_sorted(few_rows.best, {},
                                     [](const auto& trial) { return std::round(trial.forecast.seconds * 1e4); }));
  EXPECT_NE(printed(few_rows).find("slower, from communication"), std::string::npos) << few_rows;
}

TEST(Search, TradesTimeForMemoryAndSaysWhatWouldFit) {
  planning::SearchOptions options = over_two_axes(2, 256);
  const planning::Machine machine = round_machine(1e6, 0);
  const planning::Trial fastest = search(machine, options, two_layers(256)).best.front();
  options.memory_limit = fastest.needed_bytes / 2;
  const planning::SearchResult limited = search(machine, options, two_layers(256));
  ASSERT_FALSE(limited.best.empty());
  for (const planning::Trial& trial : limited.best) EXPECT_LT(trial.forecast.peak_bytes(), options.memory_limit);

  options.memory_limit = 40000;
  const planning::SearchResult none = search(machine, options, two_layers(256));
  ASSERT_TRUE(none.best.empty() && none.smallest && none.enough_ranks) << none;
  EXPECT_ERROR(none.choice(), std::to_string(none.smallest->needed_bytes - 40000) + " bytes");
  options.ranks = *none.enough_ranks;
  EXPECT_FALSE(search(machine, options, two_layers(256)).best.empty());
  options.ranks = 2;
  options.memory_limit = none.smallest->needed_bytes;
  EXPECT_FALSE(search(machine, options, two_layers(256)).best.empty());
}

TEST(Search, KeepsWhatIsGivenAndPassesOverRefusals) {
  planning::SearchOptions options = over_two_axes(6, 12);
  options.zero = {3};
  options.microbatches = {2};
  const auto build = [](const Candidate& candidate) {
    EXPECT_EQ(candidate.zero, 3);
    EXPECT_EQ(candidate.pipeline.microbatches, 2);
    if (candidate.mesh[1].size != 3) throw Error("it needs three");
    return two_layers(12)(candidate);
  };
  const planning::SearchResult result = search(round_machine(), options, build);
  EXPECT_EQ(printed(result.choice()), "dp:2,tp:3 zero=3 microbatches=2");
  EXPECT_EQ(result.obvious.at(0).why_it_lost, "refused: it needs three");
  options.ranks = 4;
  EXPECT_ERROR(search(round_machine(), options, build), "it needs three");
}

TEST(Search, RefusesOptionsThatAllowNothing) {
  const auto run = [](const planning::SearchOptions& options) { search(round_machine(), options, two_layers(4)); };
  EXPECT_ERROR(run({.ranks = 0}), "1 to");
  EXPECT_ERROR(run({.ranks = 4, .axes = {{"tp", 2}}}), "no plan for 4 ranks");
  EXPECT_ERROR(run({.zero = {2}}), "0, 1 or 3");
  EXPECT_ERROR(run({.recompute = {}}), "at least one value");
  EXPECT_ERROR(run({.batch = 4, .microbatches = {5}}), "5 micro-batches");
  EXPECT_ERROR(run({.schedules = {pipeline::ScheduleKind::kZbV}}), "zb_v");
}

TEST(Together, EveryRankGetsTheFirstOnesChoiceOrError) {
  const std::int64_t rows = world_rank() == 0 ? 4 : 1024;
  planning::SearchOptions options = over_two_axes(world_size(), rows);
  const Candidate chosen = choose(round_machine(1e6, 0), options, two_layers(rows));
  EXPECT_EQ(printed(chosen), "tp:2");
  two_layers(4)(chosen)();
  options.memory_limit = 1;
  EXPECT_ERROR(choose(round_machine(), options, two_layers(rows)), "no plan fits in 1 bytes");
}

TEST(Together, MoreRanksOnAHostThanWereMeasuredShareItsMemory) {
  planning::Machine machine = round_machine();
  machine.ranks_per_host = 1;
  machine.memory_bytes = 1000;
  EXPECT_ERROR(choose(machine, over_two_axes(world_size(), 4), two_layers(4)), "no plan fits in 500 bytes");
}

}  // namespace
}  // namespace meshgrad::test
