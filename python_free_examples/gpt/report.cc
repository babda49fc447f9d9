#include "gpt/report.h"

#include <absl/strings/str_format.h>
#include <meshgrad/meshgrad.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <iostream>

namespace gpt {
namespace {

namespace mg = meshgrad;

bool output_is_terminal() {
  if (isatty(STDOUT_FILENO) == 0) return false;
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) return true;
  // mpirun gives each rank a terminal of its own, so what counts is where mpirun writes.
  std::error_code ignored;
  const std::string target = std::filesystem::read_symlink(absl::StrFormat("/proc/%d/fd/1", getppid()), ignored);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

std::string json_number(double value) { return std::isfinite(value) ? absl::StrFormat("%.9g", value) : "null"; }

// Steps taken after the checkpoint are about to be taken again, and a killed run may have left half a line.
void drop_lines_from(const std::string& path, std::int64_t first_step) {
  constexpr std::string_view kStart = R"({"step":)";
  std::error_code ignored;  // opening the file reports it
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  std::ifstream file(path);
  std::uintmax_t kept = 0;
  for (std::string line; std::getline(file, line) && !file.eof() && line.starts_with(kStart); kept += line.size() + 1) {
    std::int64_t step = first_step;
    std::from_chars(line.data() + kStart.size(), line.data() + line.size(), step);
    if (step >= first_step) break;
  }
  std::filesystem::resize_file(path, kept, ignored);
}

}  // namespace

Report::Report(const std::string& metrics_path, std::int64_t first_step, std::int64_t steps,
               std::int64_t tokens_per_step)
    : path_(metrics_path),
      first_step_(first_step),
      steps_(steps),
      tokens_per_step_(tokens_per_step),
      speaks_(mg::world_rank() == 0),
      redraws_(output_is_terminal()) {
  if (path_.empty()) return;
  if (speaks_) {
    drop_lines_from(path_, first_step);
    file_.open(path_, std::ios::app);
  }
  const int own_error = speaks_ && !file_ ? errno : 0;
  const int error =
      mg::item<int>(mg::full({}, own_error, mg::Mesh({{"writer", 1}}, {0}), {}, {mg::DType::kInt32, mg::Device::kCpu}));
  if (error != 0) throw mg::Error("cannot write --metrics to " + path_ + ": " + std::strerror(error));
}

void Report::say(const std::string& line) const {
  if (speaks_) std::cout << line << '\n' << std::flush;
}

void Report::add(const StepMetrics& metrics) {
  if (!speaks_) return;
  if (!path_.empty()) write_metrics(metrics);
  show_progress(metrics);
  if (metrics.val_loss) say(absl::StrFormat("validation loss %.4f", *metrics.val_loss));
}

void Report::write_metrics(const StepMetrics& m) {
  file_ << absl::StrFormat(
      R"({"step":%d,"loss":%s,"grad_norm":%s,"seconds":%s,"collectives":%d,"comm_bytes":%d,"peak_bytes":%d)", m.step,
      json_number(m.loss), json_number(m.grad_norm), json_number(m.seconds), m.collectives, m.comm_bytes, m.peak_bytes);
  if (m.val_loss) file_ << R"(,"val_loss":)" << json_number(*m.val_loss);
  file_ << "}\n" << std::flush;
  if (!file_) throw mg::Error("cannot write --metrics to " + path_ + ": " + std::strerror(errno));
}

void Report::show_progress(const StepMetrics& m) {
  // The first step also fills the caches, so it is forgotten at once.
  step_seconds_ = std::lerp(step_seconds_, m.seconds,
                            std::max(0.05, 1.0 / static_cast<double>(std::max<std::int64_t>(1, m.step - first_step_))));
  since_shown_ += m.seconds;
  const std::int64_t done = m.step + 1;
  const bool due = redraws_ ? since_shown_ >= 0.1 : done % ((steps_ + 9) / 10) == 0;
  if (!due && m.step != first_step_ && done != steps_) return;
  since_shown_ = 0;
  const auto left = static_cast<std::int64_t>(step_seconds_ * static_cast<double>(steps_ - done));
  const std::string line = absl::StrFormat("step %d/%d  loss %.4f  %.0f tokens/s  %d:%02d left", done, steps_, m.loss,
                                           static_cast<double>(tokens_per_step_) / step_seconds_, left / 60, left % 60);
  std::cout << (redraws_ ? '\r' + line + "\x1b[K" : line) << (!redraws_ || done == steps_ ? "\n" : "") << std::flush;
}

}  // namespace gpt
