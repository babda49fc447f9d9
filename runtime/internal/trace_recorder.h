#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "meshgrad/runtime/internal/device_backend.h"
#include "meshgrad/runtime/internal/trace_span.h"

namespace meshgrad::internal {

// The spans that share a label. Times are in seconds.
struct SpanTotals {
  std::int64_t calls = 0;
  std::int64_t bytes = 0;
  double seconds = 0;
  double own_seconds = 0;  // outside the spans within
  double gpu_seconds = 0;
};

struct LabelOrder {
  bool operator()(const SpanLabel& a, const SpanLabel& b) const;
};
using LabelTotals = std::map<SpanLabel, SpanTotals, LabelOrder>;

struct TraceEvent {
  const SpanLabel* label;
  double start;
  double end;
  std::int64_t bytes;       // communicated during it
  std::int64_t live_bytes;  // on its device, at its end
  bool on_gpu_row = false;
};

// One rank's spans. Times count from the job's origin, which was `head_start` seconds before it was made.
class TraceRecorder {
 public:
  static constexpr std::size_t kMostEvents = 1'000'000;

  explicit TraceRecorder(double head_start);

  void open(const SpanLabel& label);
  void close();
  // Waits for the GPU, and adds the times at which it ran the spans that have ended.
  void collect_gpu_times();
  // Closes the spans that are still open.
  void stop();

  unsigned number() const { return number_; }
  double seconds() const { return (stopped_at_ > 0 ? stopped_at_ : now()) - started_at_; }
  const LabelTotals& totals() const { return totals_; }
  const std::deque<TraceEvent>& events() const { return events_; }
  std::int64_t dropped() const { return dropped_; }

 private:
  struct Open {
    LabelTotals::value_type* entry;  // null if the span is neither kept nor counted
    double start;
    std::int64_t bytes_before;
    double inner_seconds = 0;
    bool has_range = false;
    int first_mark = -1;
  };
  struct Marked {
    LabelTotals::value_type* entry;
    int first_mark;
    int last_mark;
  };

  double now() const;
  void keep(const TraceEvent& event);

  unsigned number_;
  std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
  double started_at_;
  double stopped_at_ = 0;
  LabelTotals totals_;
  std::vector<Open> open_;
  std::deque<TraceEvent> events_;
  std::int64_t dropped_ = 0;
  std::unique_ptr<DeviceTimeline> gpu_;
  std::vector<Marked> marked_;
};

}  // namespace meshgrad::internal
