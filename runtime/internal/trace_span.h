// How the library marks its work for a Trace. Without one, a span costs two branches.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "meshgrad/runtime/device.h"

namespace meshgrad::internal {

enum class SpanKind : std::uint8_t { kOp, kReshard, kCollective, kWait, kPipeline, kPhase, kUser };

struct SpanLabel {
  SpanKind kind;
  std::string name;
  Device device = Device::kCpu;
  std::string cause;
  std::string detail;
  bool implicit = false;  // a reshard that the program did not ask for
};

class TraceRecorder;
// Null unless a Trace is recording.
extern constinit TraceRecorder* trace_recorder;

// `open_span` returns the number of the recording, so that a span that outlives it is not closed in the next.
unsigned open_span(const SpanLabel& label);
void close_span(unsigned recording) noexcept;

class TraceSpan {
 public:
  // `label()` is called only if a trace is being recorded.
  template <class Label>
    requires std::is_invocable_r_v<SpanLabel, Label>
  explicit TraceSpan(const Label& label) {
    if (trace_recorder != nullptr) [[unlikely]]
      open(label);
  }
  TraceSpan(SpanKind kind, std::string_view name, Device device = Device::kCpu)
      : TraceSpan([&] { return SpanLabel{kind, std::string(name), device}; }) {}
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan() {
    if (recording_ != 0) [[unlikely]]
      close_span(recording_);
  }

 private:
  template <class Label>
  [[gnu::cold, gnu::noinline]] void open(const Label& label) {
    recording_ = open_span(label());
  }

  unsigned recording_ = 0;
};

}  // namespace meshgrad::internal
