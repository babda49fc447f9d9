#include "meshgrad/runtime/cuda/transports.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <set>

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/runtime.h"

namespace meshgrad::cuda {
namespace {

enum class Choice : std::uint8_t { kAuto, kNccl, kStaged };

Choice chosen_here() {
  const char* setting = std::getenv("MESHGRAD_CUDA_TRANSPORT");
  const std::string_view given = setting != nullptr ? setting : "";
  if (given.empty() || given == "auto") return Choice::kAuto;
  if (given == "nccl") return Choice::kNccl;
  if (given == "mpi") return Choice::kStaged;
  internal::fail("MESHGRAD_CUDA_TRANSPORT must be auto, nccl or mpi, but it is \"", given, '"');
}

// Indices cannot tell GPUs apart, since each rank may have its own CUDA_VISIBLE_DEVICES.
struct Member {
  std::array<char, sizeof(cudaUUID_t)> gpu;
  Choice choice;
};

std::vector<Member> members_of(internal::Communicator& group) {
  const std::vector<std::int64_t> counts(group.size(), sizeof(Member));
  const DenseTensor all = DenseTensor::empty({group.size() * counts[0]}, DType::kUInt8);
  auto* members = static_cast<Member*>(all.raw_data());
  std::memcpy(members[group.index()].gpu.data(), &device_properties().uuid, sizeof(cudaUUID_t));
  members[group.index()].choice = chosen_here();
  group.transport(Device::kCpu)
      .all_gather(all.view({counts[0]}, group.index() * counts[0]), all, counts, internal::Mode::kBlocking);
  return {members, members + group.size()};
}

// NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts. They then talk over loopback.
void pose_as_own_host() {
  setenv("NCCL_HOSTID", internal::text("meshgrad-rank-", world_rank()).c_str(), 1);
  setenv("NCCL_NET", "Socket", 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  for (const char* name : {"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"}) setenv(name, "1", 0);
}

}  // namespace

std::unique_ptr<internal::Transport> choose_transport(internal::Communicator& group) {
  const std::vector<Member> members = members_of(group);
  const Choice choice = members[0].choice;
  std::set<decltype(Member::gpu)> gpus;
  for (const Member& member : members) {
    if (member.choice != choice) internal::fail("MESHGRAD_CUDA_TRANSPORT must be the same on all ranks");
    gpus.insert(member.gpu);
  }
  if (choice == Choice::kStaged || (choice == Choice::kAuto && gpus.size() < members.size())) {
    return make_staged_transport(group);
  }
  // NCCL reads these once, so they are set even if only a later group has two ranks on one GPU.
  if (choice == Choice::kNccl && host_is_oversubscribed()) pose_as_own_host();
  return make_nccl_transport(group);
}

}  // namespace meshgrad::cuda
