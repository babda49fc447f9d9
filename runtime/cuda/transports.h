// The two ways in which a group moves GPU tensors. Making either is collective over the group.
#pragma once

#include "meshgrad/runtime/internal/communicator.h"

namespace meshgrad::cuda {

// NCCL, unless two members share a GPU or MESHGRAD_CUDA_TRANSPORT says otherwise.
std::unique_ptr<internal::Transport> choose_transport(internal::Communicator& group);

std::unique_ptr<internal::Transport> make_nccl_transport(internal::Communicator& group);

// Through pinned memory and the group's transport for the CPU. The host waits for the GPU in every call.
std::unique_ptr<internal::Transport> make_staged_transport(internal::Communicator& group);

}  // namespace meshgrad::cuda
