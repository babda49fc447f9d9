#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>

namespace gpt {

struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double seconds = 0;
  std::int64_t collectives = 0;
  std::int64_t comm_bytes = 0;
  std::int64_t peak_bytes = 0;
  std::optional<double> val_loss;
};

// Rank 0's account of a run: the metrics file, and progress on standard output. A terminal gets one line that is
// redrawn, and anything else about ten lines in all. Other ranks write nothing.
class Report {
 public:
  // Collective: if the file cannot be written, every rank throws. A resumed run keeps the file's lines for the
  // steps before `first_step`.
  Report(const std::string& metrics_path, std::int64_t first_step, std::int64_t steps, std::int64_t tokens_per_step);

  void say(const std::string& line) const;
  void add(const StepMetrics& metrics);

 private:
  void write_metrics(const StepMetrics& metrics);
  void show_progress(const StepMetrics& metrics);

  std::string path_;
  std::ofstream file_;
  std::int64_t first_step_;
  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  bool speaks_;
  bool redraws_;
  double step_seconds_ = 0;  // a moving average
  double since_shown_ = 0;
};

}  // namespace gpt
