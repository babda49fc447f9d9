// The deadline on waiting for other ranks. A thread keeps the time, so a blocking MPI call stays one and reads no
// clock.
#pragma once

#include <string>

#include "meshgrad/runtime/internal/call_log.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// Applies MESHGRAD_TIMEOUT.
void start_watchdog();
void stop_watchdog();

// Ends the job if it lives longer than the timeout. One that is inside another does nothing.
class Waiting {
 public:
  explicit Waiting(const CallRecord& call);
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();

 private:
  bool outermost_;
};

// The same work, whose wait has a deadline.
Pending with_deadline(Pending work, const CallRecord& call);

// Ends the job, inside a Waiting, because that world rank has turned out to be making another call.
[[noreturn]] void end_job_over_mismatch(int other_rank);

// If set, it is called when an uncaught exception is about to end the job. It must not communicate.
inline constinit void (*before_error_ends_job)() = nullptr;

// Prints an error that only this rank may know of, with its last calls.
void report_with_calls(const std::string& message);

}  // namespace meshgrad::internal
