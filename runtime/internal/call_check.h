// MESHGRAD_CHECK=1: before each call, the ranks in it tell each other what they are about to do.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "meshgrad/runtime/internal/call_log.h"

namespace meshgrad::internal {

extern constinit bool checking_calls;

// Collective over the job. The mode is on for all ranks if it is set on any.
void start_call_checks();

// The elements that a call moves between this rank and another, named by its world rank.
struct Traffic {
  int rank;
  std::int64_t sent = 0;
  std::int64_t received = 0;
};

// These end the job unless every other rank of the call is about to make the same one. They block, so the caller must
// be Waiting. The first is for a call that involves its whole group alike.
void check_call(const CallRecord& call);
void check_call(const CallRecord& call, std::span<const Traffic> peers);

// Every member's `digest`, in the group's order. Collective over the group, and only for when the mode is on.
std::vector<std::uint64_t> gather_digests(const std::vector<int>& ranks, std::uint64_t digest);

}  // namespace meshgrad::internal
