#pragma once

#include <string>

namespace meshgrad::internal {

class TraceRecorder;

// The tables of Trace::summary. A dry run's times mean nothing, so it has only those of bytes.
std::string summarize(const TraceRecorder& recorder, int rank, bool with_times);

}  // namespace meshgrad::internal
