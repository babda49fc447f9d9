// Runs train_gpt as a user would. It and mpirun are found on PATH.
#pragma once

#include <string>
#include <vector>

#include "support/scratch.h"

namespace meshgrad::test {

struct Curve {
  std::vector<double> loss;
  std::vector<double> grad_norm;
};

struct Job : Curve {
  int status = 0;
  std::string out;
  std::string err;
  // From the last line of the metrics; the validation loss is 0 if it has none.
  std::int64_t collectives = 0;
  std::int64_t peak_bytes = 0;
  double val_loss = 0;
};

Job train_gpt(int ranks, const std::string& flags, const std::string& environment = "");

// The folder of the small GPT-2 whose curves `transformers` computed in float64.
std::string tiny_gpt2();
std::string reference_flags(const std::string& optimizer);
Curve reference_curve(const std::string& optimizer);

void expect_curve(const Job& job, const Curve& expected, double tolerance = 1e-4);

inline std::string quoted(const std::string& path) { return '\'' + path + '\''; }

}  // namespace meshgrad::test
