#include "meshgrad/runtime/internal/trace_file.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "meshgrad/runtime/internal/trace_recorder.h"

namespace meshgrad::internal {
namespace {

constexpr std::string_view kHead = R"({"displayTimeUnit":"ms","traceEvents":[)";
constexpr std::string_view kTail = "\n]}\n";
constexpr const char* kCategories[] = {"op", "reshard", "collective", "wait", "pipeline", "phase", "user"};

// Bytes that are not UTF-8 become U+FFFD.
std::string quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// An open file, locked against other ranks. The first error sticks, and later calls do nothing.
class LockedFile {
 public:
  explicit LockedFile(const std::string& path) : fd_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    struct stat status{};
    if (fd_ >= 0) flock(fd_, LOCK_EX);  // some file systems have no locks, and a trace is still worth a try
    if (fd_ < 0 || fstat(fd_, &status) != 0) error_ = errno;
    if (error_ == 0 && !S_ISREG(status.st_mode)) error_ = ESPIPE;
    size_ = status.st_size;
  }
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile() {
    if (fd_ >= 0) close(fd_);
  }

  std::int64_t size() const { return size_; }
  int error() const { return error_; }

  // Makes `text` the end of the file, from `offset` on.
  void end_with(std::int64_t offset, std::string_view text) {
    for (size_ = offset; error_ == 0 && !text.empty();) {
      const ssize_t written = pwrite(fd_, text.data(), text.size(), size_);
      if (written < 0 && errno != EINTR) error_ = errno;
      text.remove_prefix(std::max<ssize_t>(written, 0));
      size_ += std::max<ssize_t>(written, 0);
    }
    if (error_ == 0 && ftruncate(fd_, size_) != 0) error_ = errno;
  }
  int take_error() { return std::exchange(error_, 0); }

 private:
  int fd_;
  int error_ = 0;
  std::int64_t size_ = 0;
};

std::string row_names(int rank, const TraceRecorder& recorder) {
  const auto name = [&](const char* what, int row, const std::string& value) {
    return absl::StrFormat(R"({"ph":"M","pid":%d,"tid":%d,"name":"%s","args":{"name":"%s"}})", rank, row, what, value);
  };
  const std::string note = recorder.dropped() > 0 ? absl::StrFormat(", less %d events", recorder.dropped()) : "";
  std::string lines = '\n' + name("process_name", 0, absl::StrFormat("rank %d%s", rank, note));
  lines += ",\n" + name("thread_name", 0, "host");
  if (std::ranges::any_of(recorder.events(), &TraceEvent::on_gpu_row)) lines += ",\n" + name("thread_name", 1, "GPU");
  return lines;
}

// The fields that all events of a label share, ending inside "args".
std::string fields_of(const SpanLabel& label) {
  std::string fields = absl::StrFormat(R"("cat":"%s","name":%s,"args":{)", kCategories[static_cast<int>(label.kind)],
                                       quoted(label.name));
  if (!label.cause.empty()) fields += R"("cause":)" + quoted(label.cause) + ',';
  if (!label.detail.empty()) fields += R"("detail":)" + quoted(label.detail) + ',';
  if (label.kind == SpanKind::kReshard) fields += label.implicit ? R"("implicit":true,)" : R"("implicit":false,)";
  return fields;
}

void write_events(LockedFile& file, int rank, const TraceRecorder& recorder) {
  constexpr std::size_t kBatchBytes = 1 << 20;
  std::map<const SpanLabel*, std::string> fields;
  for (const auto& [label, totals] : recorder.totals()) fields[&label] = fields_of(label);
  std::string lines = row_names(rank, recorder);
  std::int64_t live_bytes[2] = {-1, -1};
  for (const TraceEvent& event : recorder.events()) {
    absl::StrAppendFormat(&lines,
                          ",\n"
                          R"({"ph":"X","pid":%d,"tid":%d,"ts":%.3f,"dur":%.3f,%s"bytes":%d}})",
                          rank, int{event.on_gpu_row}, event.start * 1e6, (event.end - event.start) * 1e6,
                          fields[event.label], event.bytes);
    const Device device = event.label->device;
    if (!event.on_gpu_row &&
        std::exchange(live_bytes[static_cast<int>(device)], event.live_bytes) != event.live_bytes) {
      absl::StrAppendFormat(&lines,
                            ",\n"
                            R"({"ph":"C","pid":%d,"tid":0,"ts":%.3f,"name":"%s memory","args":{"live_bytes":%d}})",
                            rank, event.end * 1e6, device == Device::kCpu ? "cpu" : "cuda", event.live_bytes);
    }
    if (lines.size() >= kBatchBytes) file.end_with(file.size(), std::exchange(lines, {}));
  }
  file.end_with(file.size(), lines.append(kTail));
}

}  // namespace

int start_trace_file(const std::string& path) {
  LockedFile file(path);
  file.end_with(0, std::string(kHead).append(kTail));
  return file.error();
}

int add_to_trace_file(const std::string& path, int rank, const TraceRecorder& recorder) {
  LockedFile file(path);
  if (file.error() != 0) return file.error();
  const bool is_first = file.size() <= std::ssize(kHead) + std::ssize(kTail);
  const std::int64_t earlier_end = is_first ? std::ssize(kHead) : file.size() - std::ssize(kTail);
  file.end_with(is_first ? 0 : earlier_end, is_first ? kHead : ",");
  write_events(file, rank, recorder);
  const int error = file.take_error();
  if (error != 0) file.end_with(earlier_end, kTail);  // keeps the other ranks' events readable
  return error;
}

}  // namespace meshgrad::internal
