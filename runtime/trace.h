#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace meshgrad {

// While it lives, each rank records its ops, reshards, collectives, pipeline actions and memory. When it ends they go
// into one Chrome trace, which Perfetto opens, with each event's rank as its `pid`. On a GPU they are also NVTX ranges,
// and a second row shows when the GPU ran them. A rank keeps its first million events; the summary counts them all.
class Trace {
 public:
  // Collective over the job: if the file cannot be written, every rank throws. Hosts that do not share the folder each
  // get a file with their own ranks. With no path there is only the summary.
  explicit Trace(const std::string& path = "");
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  // Writes this rank's events, unless `finish` has. It waits for no other rank, and can only print an error.
  ~Trace();

  // Collective: stops recording, and returns when all ranks' events are in the file. If one fails, every rank throws.
  void finish();

  // Tables of this rank's time by op, its bytes by cause, and its costliest implicit reshards.
  std::string summary() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Names a stretch of the program in the trace, if one is being recorded.
class TraceRange {
 public:
  explicit TraceRange(std::string_view name);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();

 private:
  unsigned recording_ = 0;
};

}  // namespace meshgrad
