// Each rank's calls are a subsequence of one global order, so any two ranks must meet the calls that they share in the
// same order. Announcements therefore travel from rank to rank on one communicator, whatever the group: a rank that is
// in another group's call, or is leaving the job, is then heard at once instead of being waited for.
#include "meshgrad/runtime/internal/call_check.h"

#include <array>
#include <cstdlib>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/mpi_world.h"
#include "meshgrad/runtime/internal/settings.h"
#include "meshgrad/runtime/internal/watchdog.h"
#include "meshgrad/runtime/runtime.h"

namespace meshgrad::internal {

constinit bool checking_calls = false;

namespace {

// Nothing else sends point to point on the library's copy of the job's communicator, but MPI_Comm_create_group uses 0.
constexpr int kTag = 1;

struct Announcement {
  std::uint64_t identity;  // a hash of all that must be equal
  std::int64_t sent;
  std::int64_t received;
  std::uint64_t digest;
  std::array<char, 224> description;
};

Announcement announce(const CallRecord& call, std::uint64_t digest) {
  const std::string shape = call.cause.shape != nullptr ? text(", for a tensor of shape ", *call.cause.shape) : "";
  // Sizes and the peer differ between ranks that agree, so sizes are compared pair by pair.
  CallRecord shared = call;
  shared.elements = std::min<std::int64_t>(call.elements, 0);
  shared.peer = std::min(call.peer, 0);
  std::string identity = text(shared, shape);
  if (call.ranks != nullptr) {
    for (const int rank : *call.ranks) identity += ' ' + std::to_string(rank);
  }
  Announcement result{.identity = std::hash<std::string>()(identity), .digest = digest};
  text(call, shape).copy(result.description.data(), result.description.size() - 1);
  return result;
}

void compare(const Announcement& mine, const Announcement& theirs, int rank) {
  const bool same_call = mine.identity == theirs.identity;
  if (same_call && mine.sent == theirs.received && mine.received == theirs.sent) return;
  const auto line = [&](int owner, const Announcement& call) {
    return text("\n  rank ", owner, ": ", call.description.data(),
                same_call ? text(", sending ", call.sent, " elements and expecting ", call.received) : "");
  };
  // Not thrown: ranks outside the pair know nothing of it, so the job cannot go on.
  report_with_calls(text("ranks disagree on their next call. Every rank must run the same ops in the same order.",
                         line(world_rank(), mine), line(rank, theirs)));
  std::_Exit(1);
}

std::vector<Announcement> meet(const CallRecord& call, std::span<const Traffic> peers, std::uint64_t digest) {
  const int count = static_cast<int>(peers.size());
  std::vector<Announcement> mine(count, announce(call, digest));
  std::vector<Announcement> theirs(count);
  std::vector<MPI_Request> sends(count);
  std::vector<MPI_Request> receives(count);
  for (int i = 0; i < count; ++i) {
    mine[i].sent = peers[i].sent;
    mine[i].received = peers[i].received;
    check_mpi(MPI_Irecv(&theirs[i], sizeof(Announcement), MPI_BYTE, peers[i].rank, kTag, mpi_world(), &receives[i]),
              "MPI_Irecv");
    check_mpi(MPI_Isend(&mine[i], sizeof(Announcement), MPI_BYTE, peers[i].rank, kTag, mpi_world(), &sends[i]),
              "MPI_Isend");
  }
  // In order of arrival, so that a rank that never comes cannot hide one that disagrees.
  for (int left = count; left > 0; --left) {
    int i = 0;
    check_mpi(MPI_Waitany(count, receives.data(), &i, MPI_STATUS_IGNORE), "MPI_Waitany");
    compare(mine[i], theirs[i], peers[i].rank);
  }
  check_mpi(MPI_Waitall(count, sends.data(), MPI_STATUSES_IGNORE), "MPI_Waitall");
  return theirs;
}

std::vector<Traffic> other_members(const CallRecord& call) {
  std::vector<Traffic> peers;
  const int size = call.ranks != nullptr ? static_cast<int>(call.ranks->size()) : world_size();
  for (int i = 0; i < size; ++i) {
    const int rank = call.ranks != nullptr ? (*call.ranks)[i] : i;
    if (rank != world_rank()) peers.push_back({rank, call.elements, call.elements});
  }
  return peers;
}

}  // namespace

void start_call_checks() {
  int on = switch_setting("MESHGRAD_CHECK") ? 1 : 0;
  if (world_size() == 1) return;
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &on, 1, MPI_INT, MPI_MAX, mpi_world()), "MPI_Allreduce");
  checking_calls = on != 0;
}

void check_call(const CallRecord& call) {
  if (checking_calls) meet(call, other_members(call), 0);
}

void check_call(const CallRecord& call, std::span<const Traffic> peers) {
  if (checking_calls) meet(call, peers, 0);
}

std::vector<std::uint64_t> gather_digests(const std::vector<int>& ranks, std::uint64_t digest) {
  const CallRecord& call = log_call({.name = "comparison of replicas", .ranks = &ranks});
  const Waiting waiting(call);
  const std::vector<Announcement> theirs = meet(call, other_members(call), digest);
  std::vector<std::uint64_t> digests(ranks.size(), digest);
  for (std::size_t i = 0, next = 0; i < ranks.size(); ++i) {
    if (ranks[i] != world_rank()) digests[i] = theirs[next++].digest;
  }
  return digests;
}

}  // namespace meshgrad::internal
