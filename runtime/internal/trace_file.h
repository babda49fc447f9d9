// A Chrome trace to which ranks add their events one after another. It is valid JSON between any two additions.
#pragma once

#include <string>

namespace meshgrad::internal {

class TraceRecorder;

// These return 0, or else the system's error number.
int start_trace_file(const std::string& path);
int add_to_trace_file(const std::string& path, int rank, const TraceRecorder& recorder);

}  // namespace meshgrad::internal
