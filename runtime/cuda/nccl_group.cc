#include "meshgrad/runtime/cuda/nccl_group.h"

#include <vector>

#include "meshgrad/runtime/cuda/wait.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::cuda {
namespace {

std::vector<ncclComm_t> live_communicators;
constinit bool abandoned = false;

// All groups share one stream, so one that is stuck blocks them all.
void abandon_all() {
  abandoned = true;
  // The error that led here is the one to report.
  for (ncclComm_t comm : live_communicators) std::ignore = ncclCommAbort(comm);
  live_communicators.clear();
}

void check_usable() {
  if (abandoned) internal::fail("communication between GPUs has ended, after an earlier failure or timeout");
}

ncclResult_t state_of(ncclComm_t comm, const char* what) {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(comm, &state), "ncclCommGetAsyncError");
  check_nccl(state, what);
  return state;
}

void throw_if_any_failed() {
  for (ncclComm_t comm : live_communicators) state_of(comm, "communication between GPUs");
}

void wait_until_issued(ncclComm_t comm, const char* what) {
  const Deadline deadline(what);
  while (state_of(comm, what) == ncclInProgress) deadline.pause();
}

}  // namespace

void check_nccl(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string message = internal::text(call, " failed: ", ncclGetErrorString(status), ": ",
                                             ncclGetLastError(nullptr), " (NCCL_DEBUG=WARN says more)");
  abandon_all();
  internal::fail(message);
}

NcclGroup::NcclGroup(internal::Communicator& group) {
  check_usable();
  const DenseTensor bytes = DenseTensor::empty({sizeof(ncclUniqueId)}, DType::kUInt8);
  auto* id = static_cast<ncclUniqueId*>(bytes.raw_data());
  if (group.index() == 0) check_nccl(ncclGetUniqueId(id), "ncclGetUniqueId");
  std::vector<std::int64_t> counts(group.size(), 0);
  counts[0] = bytes.numel();
  group.transport(Device::kCpu)
      .all_gather(bytes.view({counts[group.index()]}), bytes, counts, internal::Mode::kBlocking);
  // Setting up allocates and loads kernels, which can deadlock with another communicator's kernel that is running.
  wait_for_device("the GPU's work, before creating an NCCL communicator");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  check_nccl(ncclCommInitRankConfig(&comm_, group.size(), *id, group.index(), &config), "ncclCommInitRankConfig");
  live_communicators.push_back(comm_);
  watch_peers({.throw_if_failed = throw_if_any_failed, .abandon = abandon_all});
  wait_until_issued(comm_, "ncclCommInitRankConfig");
}

void NcclGroup::start() const {
  check_usable();
  check_nccl(ncclGroupStart(), "ncclGroupStart");
}

void NcclGroup::end(const char* what) const {
  check_nccl(ncclGroupEnd(), what);
  wait_until_issued(comm_, what);
}

}  // namespace meshgrad::cuda
