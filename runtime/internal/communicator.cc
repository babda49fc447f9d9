#include "meshgrad/runtime/internal/communicator.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "meshgrad/runtime/comm_stats.h"
#include "meshgrad/runtime/internal/device_backend.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/mpi_transport.h"
#include "meshgrad/runtime/runtime.h"

namespace meshgrad {
namespace {

constinit CommStats totals;

}  // namespace

CommStats comm_stats() { return totals; }

CommStats operator-(const CommStats& later, const CommStats& earlier) {
  return {.all_reduces = later.all_reduces - earlier.all_reduces,
          .all_gathers = later.all_gathers - earlier.all_gathers,
          .reduce_scatters = later.reduce_scatters - earlier.reduce_scatters,
          .all_to_alls = later.all_to_alls - earlier.all_to_alls,
          .exchanges = later.exchanges - earlier.exchanges,
          .bytes = later.bytes - earlier.bytes};
}

namespace internal {
namespace {

std::int64_t total(Counts counts) { return std::accumulate(counts.begin(), counts.end(), std::int64_t{0}); }

void check_buffers(const char* call, const DenseTensor& in, std::int64_t in_count, const DenseTensor& out,
                   std::int64_t out_count) {
  if (in.dtype() != out.dtype() || in.device() != out.device() || in.numel() != in_count || out.numel() != out_count) {
    fail(call, ": needs ", in_count, " elements in and ", out_count, " out, alike in dtype and device, but got ", in,
         " and ", out);
  }
}

Pending copy_alone(const DenseTensor& in, const DenseTensor& out) {
  out.copy_from(in);
  return nullptr;
}

void count(std::int64_t& calls, std::int64_t bytes) {
  ++calls;
  totals.bytes += bytes;
}

}  // namespace

Communicator::Communicator(const std::vector<int>& ranks)
    : ranks_(ranks), index_(static_cast<int>(std::ranges::find(ranks, world_rank()) - ranks.begin())) {
  if (index_ == size()) fail("rank ", world_rank(), " cannot use a group that it is not in");
  if (size() > 1) transports_[static_cast<int>(Device::kCpu)] = make_mpi_transport(ranks);
}

Communicator& Communicator::of(const std::vector<int>& ranks) {
  static auto* const groups = new std::map<std::vector<int>, std::unique_ptr<Communicator>>;
  std::unique_ptr<Communicator>& group = (*groups)[ranks];
  if (!group) group.reset(new Communicator(ranks));
  return *group;
}

Communicator& Communicator::world() {
  std::vector<int> ranks(world_size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return of(ranks);
}

Transport& Communicator::transport(Device device) {
  std::unique_ptr<Transport>& transport = transports_[static_cast<int>(device)];
  if (!transport) transport = cuda_backend().make_transport(*this);
  return *transport;
}

Pending Communicator::all_reduce(const DenseTensor& in, const DenseTensor& out, ReduceOp op, Mode mode) {
  check_buffers("all_reduce", in, in.numel(), out, in.numel());
  if (size() == 1) return copy_alone(in, out);
  count(totals.all_reduces, in.nbytes());
  return transport(in.device()).all_reduce(in, out, op, mode);
}

Pending Communicator::all_gather(const DenseTensor& in, const DenseTensor& out, Counts counts, Mode mode) {
  check_buffers("all_gather", in, counts[index_], out, total(counts));
  if (size() == 1) return copy_alone(in, out);
  count(totals.all_gathers, out.nbytes());
  return transport(in.device()).all_gather(in, out, counts, mode);
}

Pending Communicator::reduce_scatter(const DenseTensor& in, const DenseTensor& out, Counts counts, ReduceOp op,
                                     Mode mode) {
  check_buffers("reduce_scatter", in, total(counts), out, counts[index_]);
  if (size() == 1) return copy_alone(in, out);
  count(totals.reduce_scatters, in.nbytes());
  return transport(in.device()).reduce_scatter(in, out, counts, op, mode);
}

Pending Communicator::all_to_all(const DenseTensor& in, Counts sent, const DenseTensor& out, Counts received,
                                 std::int64_t largest, Mode mode) {
  check_buffers("all_to_all", in, total(sent), out, total(received));
  if (size() == 1) return copy_alone(in, out);
  count(totals.all_to_alls, std::max(in.nbytes(), out.nbytes()));
  return transport(in.device()).all_to_all(in, sent, out, received, largest, mode);
}

Pending Communicator::exchange(std::span<const Transfer> sends, std::span<const Transfer> receives, Mode mode) {
  if (sends.empty() && receives.empty()) return nullptr;
  std::int64_t bytes = 0;
  for (const auto transfers : {sends, receives}) {
    for (const Transfer& transfer : transfers) bytes += transfer.tensor.nbytes();
  }
  count(totals.exchanges, bytes);
  return transport((sends.empty() ? receives : sends).front().tensor.device()).exchange(sends, receives, mode);
}

}  // namespace internal
}  // namespace meshgrad
