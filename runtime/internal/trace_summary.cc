#include "meshgrad/runtime/internal/trace_summary.h"

#include <absl/strings/str_format.h>

#include <algorithm>

#include "meshgrad/runtime/internal/trace_recorder.h"

namespace meshgrad::internal {
namespace {

using Row = std::pair<std::string, SpanTotals>;

// Sums the labels to which `title` gives one text, leaves out those to which it gives none, and puts the largest first.
template <class Title, class Size>
std::vector<Row> rows_of(const TraceRecorder& recorder, const Title& title, const Size& size) {
  std::map<std::string, SpanTotals> sums;
  for (const auto& [label, totals] : recorder.totals()) {
    const std::string text = title(label);
    if (text.empty() || totals.calls == 0) continue;
    SpanTotals& sum = sums[text];
    sum.calls += label.kind == SpanKind::kWait ? 0 : totals.calls;
    sum.bytes += totals.bytes;
    sum.seconds += totals.seconds;
    sum.own_seconds += totals.own_seconds;
    sum.gpu_seconds += label.kind == SpanKind::kOp ? totals.gpu_seconds : 0;
  }
  std::vector<Row> rows(sums.begin(), sums.end());
  std::ranges::stable_sort(rows, std::greater(), [&](const Row& row) { return size(row.second); });
  return rows;
}

bool communicates(const SpanLabel& label) {
  return label.kind == SpanKind::kCollective || label.kind == SpanKind::kWait;
}

std::string time_by_op(const TraceRecorder& recorder) {
  constexpr std::size_t kShown = 16;
  std::vector<Row> rows = rows_of(
      recorder,
      [](const SpanLabel& label) -> std::string {
        if (label.kind == SpanKind::kReshard) return "(copies in reshards)";
        return label.kind == SpanKind::kOp || communicates(label) ? label.name : "";
      },
      [](const SpanTotals& totals) { return std::max(totals.own_seconds, totals.gpu_seconds); });
  rows.resize(std::min(rows.size(), kShown));
  const bool has_gpu = std::ranges::any_of(rows, [](const Row& row) { return row.second.gpu_seconds > 0; });
  std::string table =
      absl::StrFormat("\n%10s %6s %9s%s  time by op\n", "ms", "share", "calls", has_gpu ? "     GPU ms" : "");
  const double whole = recorder.seconds();
  double rest = whole;
  for (const auto& [name, totals] : rows) {
    absl::StrAppendFormat(&table, "%10.2f %5.1f%% %9d%s  %s\n", totals.own_seconds * 1e3,
                          100 * totals.own_seconds / whole, totals.calls,
                          has_gpu ? absl::StrFormat(" %10.2f", totals.gpu_seconds * 1e3) : "", name);
    rest -= totals.own_seconds;
  }
  return table +
         absl::StrFormat("%10.2f %5.1f%% %*s  (all else)\n", rest * 1e3, 100 * rest / whole, has_gpu ? 20 : 9, "");
}

template <class Title>
std::string bytes_by(const TraceRecorder& recorder, const char* heading, std::size_t shown, bool with_times,
                     const Title& title) {
  std::vector<Row> rows = rows_of(recorder, title, [](const SpanTotals& totals) { return totals.bytes; });
  std::erase_if(rows, [](const Row& row) { return row.second.bytes == 0; });
  if (rows.empty()) return absl::StrFormat("\n%s: none\n", heading);
  rows.resize(std::min(rows.size(), shown));
  std::string table = absl::StrFormat("\n%s%16s %9s  %s\n", with_times ? "        ms" : "", "bytes", "calls", heading);
  for (const auto& [name, totals] : rows) {
    if (with_times) absl::StrAppendFormat(&table, "%10.2f", totals.seconds * 1e3);
    absl::StrAppendFormat(&table, "%16d %9d  %s\n", totals.bytes, totals.calls, name);
  }
  return table;
}

}  // namespace

std::string summarize(const TraceRecorder& recorder, int rank, bool with_times) {
  std::string text = absl::StrFormat("Trace of rank %d", rank);
  text += with_times ? absl::StrFormat(", %.3f s\n%s", recorder.seconds(), time_by_op(recorder)) : "\n";
  text += bytes_by(recorder, "bytes by cause", 16, with_times, [](const SpanLabel& label) -> std::string {
    if (!communicates(label)) return "";
    return label.cause.empty() ? label.name : label.cause;
  });
  text += bytes_by(recorder, "costliest implicit reshards", 5, with_times, [](const SpanLabel& label) -> std::string {
    return label.implicit ? label.cause + ": " + label.detail : "";
  });
  if (recorder.dropped() > 0) {
    absl::StrAppendFormat(&text, "\nThe trace keeps the first %d events and leaves out %d.\n",
                          TraceRecorder::kMostEvents, recorder.dropped());
  }
  return text;
}

}  // namespace meshgrad::internal
