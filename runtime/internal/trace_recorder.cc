#include "meshgrad/runtime/internal/trace_recorder.h"

#include <algorithm>
#include <tuple>

#include "meshgrad/runtime/comm_stats.h"
#include "meshgrad/runtime/internal/dry_job.h"
#include "meshgrad/runtime/memory.h"

namespace meshgrad::internal {
namespace {

// Each collection waits for the GPU, so they are rare.
constexpr std::size_t kMostMarked = 1 << 14;

constinit unsigned recordings = 0;

}  // namespace

constinit TraceRecorder* trace_recorder = nullptr;

unsigned open_span(const SpanLabel& label) {
  trace_recorder->open(label);
  return trace_recorder->number();
}

void close_span(unsigned recording) noexcept {
  if (trace_recorder != nullptr && trace_recorder->number() == recording) trace_recorder->close();
}

bool LabelOrder::operator()(const SpanLabel& a, const SpanLabel& b) const {
  return std::tie(a.kind, a.device, a.name, a.cause, a.detail) < std::tie(b.kind, b.device, b.name, b.cause, b.detail);
}

TraceRecorder::TraceRecorder(double head_start) : number_(++recordings), started_at_(head_start) {}

double TraceRecorder::now() const {
  return started_at_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - made_).count();
}

void TraceRecorder::open(const SpanLabel& label) {
  const bool on_gpu = label.device == Device::kCuda && !is_dry();
  if (on_gpu && !gpu_) gpu_ = cuda_backend().make_timeline();
  if (marked_.size() >= kMostMarked && std::ranges::all_of(open_, [](const Open& o) { return o.first_mark < 0; })) {
    collect_gpu_times();
  }
  // A program may give every range another name, so those that are dropped leave nothing behind.
  const bool forgotten = label.kind == SpanKind::kUser && events_.size() >= kMostEvents;
  Open span{forgotten ? nullptr : &*totals_.try_emplace(label).first, 0, comm_stats().bytes};
  if (gpu_) {
    gpu_->push_range(label.name.c_str());
    span.has_range = true;
    if (on_gpu) span.first_mark = gpu_->mark();
  }
  span.start = now();
  open_.push_back(span);
}

void TraceRecorder::close() {
  const double end = now();
  const Open span = open_.back();
  open_.pop_back();
  if (span.first_mark >= 0) marked_.push_back({span.entry, span.first_mark, gpu_->mark()});
  if (span.has_range) gpu_->pop_range();
  if (!open_.empty()) open_.back().inner_seconds += end - span.start;
  if (span.entry == nullptr) {
    ++dropped_;
    return;
  }
  auto& [label, totals] = *span.entry;
  const std::int64_t bytes = comm_stats().bytes - span.bytes_before;
  ++totals.calls;
  totals.bytes += bytes;
  totals.seconds += end - span.start;
  totals.own_seconds += end - span.start - span.inner_seconds;
  keep({&label, span.start, end, bytes, memory_stats(label.device).live_bytes});
}

void TraceRecorder::keep(const TraceEvent& event) {
  if (events_.size() < kMostEvents) {
    events_.push_back(event);
  } else {
    ++dropped_;
  }
}

void TraceRecorder::collect_gpu_times() {
  if (marked_.empty()) return;
  const std::vector<double> ages = gpu_->take_ages();
  const double end = now();
  for (const Marked& span : std::exchange(marked_, {})) {
    span.entry->second.gpu_seconds += ages[span.first_mark] - ages[span.last_mark];
    keep({&span.entry->first, end - ages[span.first_mark], end - ages[span.last_mark], 0, 0, true});
  }
}

void TraceRecorder::stop() {
  while (!open_.empty()) close();
  stopped_at_ = now();
}

}  // namespace meshgrad::internal
