#include "train_gpt/job.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

namespace meshgrad::test {
namespace {

using nlohmann::json;

json reference(const std::string& optimizer) {
  return json::parse(read_file(tiny_gpt2() + "/curves.json")).at(optimizer);
}

}  // namespace

Job train_gpt(int ranks, const std::string& flags, const std::string& environment) {
  const Scratch scratch;
  const std::string launcher = ranks > 1 ? "mpirun -np " + std::to_string(ranks) : "";
  const std::string command = environment + " timeout --foreground 120 " + launcher +
                              " train_gpt --device=cpu --metrics=" + quoted(scratch.path("metrics")) + ' ' + flags +
                              " >" + quoted(scratch.path("out")) + " 2>" + quoted(scratch.path("err"));
  Job job;
  job.status = WEXITSTATUS(std::system(command.c_str()));
  job.out = read_file(scratch.path("out"));
  job.err = read_file(scratch.path("err"));
  std::ifstream metrics(scratch.path("metrics"));
  for (std::string text; std::getline(metrics, text);) {
    const json line = json::parse(text);
    EXPECT_EQ(line.at("step"), job.loss.size());
    EXPECT_GT(line.at("seconds"), 0);
    job.loss.push_back(line.at("loss"));
    job.grad_norm.push_back(line.at("grad_norm"));
    job.collectives = line.at("collectives");
    job.peak_bytes = line.at("peak_bytes");
    job.val_loss = line.value("val_loss", 0.0);
  }
  return job;
}

std::string tiny_gpt2() { return std::string(std::getenv("MESHGRAD_TEST_DATA")) + "/tiny_gpt2"; }

std::string reference_flags(const std::string& optimizer) {
  return "--init=" + quoted(tiny_gpt2()) + " --data=" + quoted(tiny_gpt2() + "/text.txt") + " --sample=2 " +
         reference(optimizer).at("flags").get<std::string>() + ' ';
}

Curve reference_curve(const std::string& optimizer) {
  const json curve = reference(optimizer);
  return {curve.at("loss"), curve.at("grad_norm")};
}

void expect_curve(const Job& job, const Curve& expected, double tolerance) {
  ASSERT_EQ(job.status, 0) << job.err;
  ASSERT_FALSE(expected.loss.empty());
  ASSERT_EQ(job.loss.size(), expected.loss.size());
  for (std::size_t step = 0; step < job.loss.size(); ++step) {
    EXPECT_NEAR(job.loss[step] / expected.loss[step], 1, tolerance) << "loss at step " << step;
    EXPECT_NEAR(job.grad_norm[step] / expected.grad_norm[step], 1, tolerance) << "norm at step " << step;
  }
}

}  // namespace meshgrad::test
