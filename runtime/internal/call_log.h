// A record of this rank's latest calls to other ranks, for the message that ends a stuck job.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "meshgrad/runtime/device.h"
#include "meshgrad/runtime/dtype.h"
#include "meshgrad/runtime/internal/trace_span.h"
#include "meshgrad/runtime/shape.h"

namespace meshgrad::internal {

// Why ranks communicate: {"input of", "matmul"}. Records keep the views, so the text must be static.
struct CallCause {
  std::string_view role;
  std::string_view op;
  const Shape* shape = nullptr;  // the global one, if a single tensor is being moved; valid only inside its CauseScope
};

extern constinit CallCause current_cause;

// Gives the calls made during its life a cause, which must be the same on all the ranks that take part.
class CauseScope {
 public:
  CauseScope(std::string_view role, std::string_view op, const Shape* shape = nullptr)
      : previous_(std::exchange(current_cause, {role, op, shape})) {}
  CauseScope(const CauseScope&) = delete;
  CauseScope& operator=(const CauseScope&) = delete;
  ~CauseScope() { current_cause = previous_; }

 private:
  CallCause previous_;
};

struct CallRecord {
  const char* name = "";                    // static
  const std::vector<int>* ranks = nullptr;  // the group, which lasts as long as the process; null for the whole job
  std::int64_t elements = -1;               // negative if no tensor moves
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  bool creates_group = false;
  int peer = -1;            // for an exchange: the first of the world ranks that it involves
  std::int64_t number = 0;  // among the group's collectives, from 1; an exchange, which not all members make, has none
  CallCause cause = current_cause;
};

// Numbers the call and keeps it. The result is valid until several more calls have been logged.
const CallRecord& log_call(const CallRecord& call);

// The calls that are kept, oldest first, as indented lines under a heading.
std::string recent_calls();

// Prints "all_reduce(sum) of 8 float32 (output of matmul), call 3 of ranks 0,1".
std::ostream& operator<<(std::ostream& out, const CallRecord& call);

SpanLabel label_of(const CallRecord& call, SpanKind kind);

}  // namespace meshgrad::internal
