#include <nlohmann/json.hpp>
#include <set>

#include "train_gpt/job.h"

namespace meshgrad::test {
namespace {

using nlohmann::json;

std::vector<json> metrics_of(int ranks, const std::string& flags) {
  const Scratch scratch;
  const Job job = train_gpt(ranks, flags + " --metrics=" + quoted(scratch.path("metrics")));
  EXPECT_EQ(job.status, 0) << job.err;
  std::vector<json> lines;
  std::ifstream file(scratch.path("metrics"));
  for (std::string line; std::getline(file, line);) lines.push_back(json::parse(line));
  return lines;
}

TEST(Profiling, ADryRunForecastsTheRealRun) {
  for (const auto& [ranks, layout] : std::vector<std::pair<int, std::string>>{
           {4, "--mesh=dp:2,tp:2"},
           {2, "--mesh=pp:2 --microbatches=3"},
           {3, "--mesh=dp:3 --zero=3 --recompute --dropout=0.1"},
           {4, "--mesh=tp:2,pp:2 --chunks=2 --microbatches=2 --sequence_parallel --dtype=float16"},
           {4, "--mesh=dp:2,pp:2 --zero=1 --optimizer=lamb --dtype=bfloat16"}}) {
    const std::string flags =
        layout + " --width=48 --heads=3 --batch=7 --context=19 --steps=4 --val_fraction=0 --sample=0";
    const std::vector<json> real = metrics_of(ranks, flags);
    const std::vector<json> dry = metrics_of(1, flags + " --dry_run");
    ASSERT_EQ(dry.size(), 4) << layout;
    ASSERT_EQ(real.size(), 4) << layout;
    for (std::size_t step = 0; step < real.size(); ++step) {
      for (const char* key : {"step", "collectives", "comm_bytes"})
        EXPECT_EQ(dry[step].at(key), real[step].at(key)) << layout;
      EXPECT_NEAR(dry[step].at("peak_bytes").get<double>() / real[step].at("peak_bytes").get<double>(), 1, 0.1)
          << layout;
      EXPECT_FALSE(dry[step].contains("loss"));
    }
  }
}

TEST(Profiling, ADryRunPlansAThousandRanksInLittleMemory) {
  const Scratch scratch;
  const Job job = train_gpt(1,
                            "--dry_run --device=cuda --layers=96 --heads=96 --width=12288 --context=2048 --batch=1536 "
                            "--mesh=dp:16,tp:8,pp:8 --chunks=3 --microbatches=16 --pipeline=interleaved --zero=1 "
                            "--metrics= --out=" +
                                quoted(scratch.path("out")),
                            "ulimit -d 1000000;");
  ASSERT_EQ(job.status, 0) << job.err;
  // Idle over busy time is (p - 1) / (v m) = 7 / 48.
  EXPECT_NE(job.out.find("idle share: 12.7%"), std::string::npos) << job.out;
  EXPECT_FALSE(std::filesystem::exists(scratch.path("out")));
}

TEST(Profiling, ATraceOutlastsAnError) {
  const Scratch scratch;
  const Job job = train_gpt(1, "--layers=1 --lr=1e30 --warmup=0 --metrics= --trace=" + quoted(scratch.path("trace")),
                            "MESHGRAD_CHECK_FINITE=1");
  EXPECT_EQ(job.status, 1);
  EXPECT_NE(json::parse(read_file(scratch.path("trace"))).dump().find("step 1"), std::string::npos);
}

TEST(Profiling, ATraceHasEveryRanksActionsAndChangesNoResult) {
  const Scratch scratch;
  const Job job = train_gpt(
      4, reference_flags("adamw") + "--mesh=dp:2,pp:2 --microbatches=2 --trace=" + quoted(scratch.path("trace")));
  expect_curve(job, reference_curve("adamw"));
  EXPECT_NE(job.out.find("bucket of gradients"), std::string::npos) << job.out;
  std::set<std::pair<int, std::string>> seen;
  const json trace = json::parse(read_file(scratch.path("trace")));
  for (const json& event : trace.at("traceEvents")) seen.emplace(event.at("pid"), event.value("cat", ""));
  for (int rank = 0; rank < 4; ++rank) {
    for (const char* kind : {"op", "reshard", "collective", "wait", "pipeline", "phase", "user"})
      EXPECT_TRUE(seen.contains({rank, kind})) << "rank " << rank << " has no " << kind;
  }
}

}  // namespace
}  // namespace meshgrad::test
