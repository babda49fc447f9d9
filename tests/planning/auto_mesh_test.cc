// train_gpt --mesh=auto, as a user runs it.
#include <absl/strings/str_split.h>

#include <nlohmann/json.hpp>

#include "planning/machines.h"
#include "train_gpt/job.h"

namespace meshgrad::test {
namespace {

std::string machine_flag(const Scratch& scratch, double bandwidth) {
  planning::save_machine(scratch.path("machine"), round_machine(bandwidth, 0));
  return " --machine=" + quoted(scratch.path("machine")) + ' ';
}

Job dry_job(const std::string& flags, const std::string& environment = "") {
  return train_gpt(1, "--dry_run --metrics= " + flags, environment);
}

std::string last_line_of(const Job& job) {
  const std::vector<std::string> lines = absl::StrSplit(job.out, '\n', absl::SkipEmpty());
  return lines.empty() ? job.err : lines.back();
}

bool says(const std::string& text, const std::string& words) { return text.find(words) != std::string::npos; }

TEST(AutoMesh, ChangesWithTheLinkAndKeepsWhatWasGiven) {
  const Scratch scratch;
  const std::string model = "--mesh=auto --ranks=2 --layers=4 --width=64 --batch=4 --context=15";
  EXPECT_EQ(last_line_of(dry_job(model + machine_flag(scratch, 1e30))),
            "--mesh=dp:2 --zero=0 --microbatches=1 --pipeline=1f1b --chunks=1");
  const std::string slow = machine_flag(scratch, 1e6);
  EXPECT_TRUE(last_line_of(dry_job(model + slow)).starts_with("--mesh=pp:2 "));
  const std::string kept =
      last_line_of(dry_job(model + slow + "--microbatches=1 --pipeline 1f1b --zero=1 --recompute"));
  EXPECT_TRUE(kept.ends_with("--zero=1 --microbatches=1 --pipeline=1f1b --chunks=1 --recompute")) << kept;
}

TEST(AutoMesh, KeepsADefaultThatAFlagfileGives) {
  const Scratch scratch;
  const std::string line = last_line_of(
      dry_job("--mesh=auto --ranks=2 --layers=4 --width=64 --batch=4 --context=15" + machine_flag(scratch, 1e6) +
              "--flagfile=" + quoted(scratch.write("flags", "--microbatches=1\n--pipeline=1f1b\n"))));
  EXPECT_TRUE(says(line, "--microbatches=1 --pipeline=1f1b")) << line;
}

TEST(AutoMesh, KeepsADefaultFromTheEnvironmentAndWarnsIfTheMeshDoesNotUseIt) {
  const Scratch scratch;
  const std::string flags = "--mesh=auto --ranks=2 --layers=4 --width=64 --batch=4 --context=15 --fromenv=pipeline";
  const Job slow = dry_job(flags + machine_flag(scratch, 1e6), "FLAGS_pipeline=1f1b");
  EXPECT_TRUE(says(last_line_of(slow), "--pipeline=1f1b")) << slow.out;
  EXPECT_EQ(slow.err, "");
  const Job fast = dry_job(flags + machine_flag(scratch, 1e30), "FLAGS_pipeline=1f1b");
  EXPECT_TRUE(says(fast.err, "--pipeline has no effect")) << fast.err;
}

TEST(AutoMesh, WarnsOfADtypeThatWasNotMeasured) {
  const Scratch scratch;
  planning::Machine machine = planning::read_machine("h100");
  machine.is_measured = true;
  machine.kernels["matmul"].erase(DType::kBFloat16);
  planning::save_machine(scratch.path("machine"), machine);
  const Job job = dry_job("--layers=1 --dtype=bfloat16 --machine=" + quoted(scratch.path("machine")));
  EXPECT_TRUE(says(job.err, "no rates for bfloat16")) << job.err;
}

TEST(AutoMesh, WarnsIfOneHostCannotHoldAllTheRanks) {
  const Scratch scratch;
  planning::Machine machine = round_machine();
  machine.ranks_per_host = 1;
  const auto errors_with = [&](std::int64_t memory) {
    machine.memory_bytes = memory;
    planning::save_machine(scratch.path("machine"), machine);
    return dry_job("--mesh=auto --ranks=4 --layers=1 --machine=" + quoted(scratch.path("machine"))).err;
  };
  EXPECT_TRUE(says(errors_with(8'000'000), "memory limit of 2000000 for one host"));
  EXPECT_EQ(errors_with(8'000'000'000), "");
}

TEST(AutoMesh, PastedFlagsHaveTheSamePrediction) {
  const Scratch scratch;
  const std::string model = "--layers=2 --width=32 --steps=2" + machine_flag(scratch, 1e8);
  const std::string flags =
      last_line_of(dry_job(model + "--mesh=auto --ranks=4 --metrics=" + quoted(scratch.path("a"))));
  ASSERT_EQ(dry_job(model + flags + " --metrics=" + quoted(scratch.path("b"))).status, 0);
  const std::string metrics = read_file(scratch.path("a"));
  EXPECT_EQ(metrics, read_file(scratch.path("b")));
  const auto line = nlohmann::json::parse(metrics.substr(0, metrics.find('\n')));
  double parts = 0;
  for (const char* key : {"compute_seconds", "exposed_seconds", "idle_seconds"}) parts += line.at(key).get<double>();
  EXPECT_NEAR(parts / line.at("predicted_seconds").get<double>(), 1, 1e-6);
}

TEST(AutoMesh, ARunThatMeasuresItsMachineKeepsTheCurve) {
  const Job job = train_gpt(2, reference_flags("adamw") + "--mesh=auto");
  expect_curve(job, reference_curve("adamw"));
  EXPECT_TRUE(says(job.out, "(measured)") && says(job.out, "Chose --mesh=")) << job.out;
}

TEST(AutoMesh, AResumedJobChoosesAgainOnOtherRanks) {
  const Scratch scratch;
  const std::string flags = reference_flags("adamw") + machine_flag(scratch, 1e6) +
                            "--mesh=auto --resume --save_every=2 --keep=99 --out=" + quoted(scratch.path("run"));
  const Curve expected = reference_curve("adamw");
  expect_curve(train_gpt(2, flags), expected);
  for (const auto& entry : std::vector(std::filesystem::directory_iterator(scratch.path("run")), {})) {
    if (entry.path().filename().string() > "step-00000002") std::filesystem::remove_all(entry);
  }
  const Job resumed = train_gpt(3, flags + " --metrics=" + quoted(scratch.path("rest")));
  ASSERT_EQ(resumed.status, 0) << resumed.err;
  std::ifstream lines(scratch.path("rest"));
  std::size_t step = 2;
  for (std::string line; std::getline(lines, line); ++step)
    EXPECT_NEAR(nlohmann::json::parse(line).at("loss").get<double>() / expected.loss.at(step), 1, 1e-4);
  EXPECT_EQ(step, expected.loss.size());
}

// A rank that passes the limit warns, so an empty standard error speaks for all of them.
TEST(AutoMesh, ARunStaysUnderTheSmallestLimitThatItAccepts) {
  for (const std::string model : {"--layers=3 --width=48 --heads=3", "--layers=2 --width=64 --dtype=bfloat16"}) {
    const Scratch scratch;
    const std::string flags = model + " --batch=7 --context=40 --steps=4 --sample=0 --val_fraction=0 --mesh=auto " +
                              machine_flag(scratch, 1e8) + "--save_every=1 --out=" + quoted(scratch.path("run"));
    const Job refused = dry_job(flags + " --ranks=2 --memory_limit=1e3");
    ASSERT_EQ(refused.status, 1);
    const std::string before = "a memory limit of ";
    ASSERT_TRUE(says(refused.err, before)) << refused.err;
    const std::int64_t limit = std::stoll(refused.err.substr(refused.err.find(before) + before.size()));
    const Job job = train_gpt(2, flags + " --memory_limit=" + std::to_string(limit));
    EXPECT_EQ(job.status, 0);
    EXPECT_EQ(job.err, "");
    EXPECT_LE(job.peak_bytes, limit);
  }
}

TEST(AutoMesh, AGivenMeshLeavesRoomForUnevenExperts) {
  const Scratch scratch;
  const std::string config = scratch.write("config.json", R"({"model_type": "mixtral", "vocab_size": 256,
      "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
      "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 16})");
  const std::string flags = "--mesh=ep:2 --steps=3 --config=" + quoted(config) + machine_flag(scratch, 1e8);
  const Job free = dry_job(flags + "--metrics=" + quoted(scratch.path("metrics")));
  ASSERT_EQ(free.status, 0) << free.err;
  const std::vector<std::string> lines = absl::StrSplit(read_file(scratch.path("metrics")), '\n', absl::SkipEmpty());
  const std::int64_t peak = nlohmann::json::parse(lines.back()).at("peak_bytes");
  EXPECT_TRUE(says(dry_job(flags + "--memory_limit=" + std::to_string(peak * 11 / 10)).err, "over --memory_limit"));
  EXPECT_EQ(dry_job(flags + "--memory_limit=" + std::to_string(peak * 13 / 10)).status, 0);
}

TEST(AutoMesh, BadFlagsAreRefused) {
  for (const auto& [flags, words] : std::vector<std::pair<std::string, std::string>>{
           {"--ranks=2", "--ranks is 2, but the job has 1"},
           {"--dry_run --ranks=4 --mesh=dp:2", "--mesh has 2"},
           {"--dry_run --mesh=auto --ranks=0", "--ranks must be"},
           {"--mesh=auto --memory_limit=0", "--memory_limit must be"},
           {"--mesh=auto --memory_limit=2GB", "such as 2e9"},
           {"--mesh=auto --machine=absent", "cannot read the machine absent"},
           {"--dry_run --mesh=auto --machine=h100 --chunks=5", "fewer chunks"},
           {"--machine=h100 --memory_limit=1000", "over --memory_limit"}}) {
    const Job job = train_gpt(1, flags);
    EXPECT_EQ(job.status, 1) << flags;
    EXPECT_TRUE(says(job.err, words)) << job.err;
  }
}

TEST(LargeJob, AThousandGpusArePlannedInTwoGigabytes) {
  const Job job = dry_job(
      "--device=cuda --mesh=auto --machine=h100 --ranks=1024 --layers=96 --heads=96 --width=12288 --vocab=50257 "
      "--context=2048 --batch=1536 --dtype=bfloat16",
      "ulimit -d 2000000;");
  ASSERT_EQ(job.status, 0) << job.err;
  EXPECT_TRUE(says(job.out, "unmeasured") && says(job.out, "more memory")) << job.out;
  EXPECT_TRUE(last_line_of(job).starts_with("--mesh=")) << job.out;
}

}  // namespace
}  // namespace meshgrad::test
