// cuDNN's fused attention, with the contracts of kernels::attention and kernels::attention_grad. False means that
// nothing was done, and the portable path must run: cuDNN is absent or turned off, or the call is beyond its limits.
#pragma once

#include <optional>

#include "meshgrad/kernels/cuda/cudnn/fused_attention.h"
#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad::cuda {

bool cudnn_attention(const kernels::Attention& attention, kernels::Out out, kernels::Out lse);

bool cudnn_attention_grad(const kernels::Attention& attention, kernels::In g, kernels::In out, kernels::In lse,
                          const kernels::Heads& dq, const kernels::Heads& dk, const kernels::Heads& dv);

struct CudnnCall {
  FusedAttentionProblem problem;
  std::array<void*, kRoles> tensors;
};

// The call in cuDNN's terms, if it has any. `gradients` is empty for the forward pass, and otherwise g, dq, dk and dv.
std::optional<CudnnCall> as_cudnn_call(const kernels::Attention& attention, kernels::In out, kernels::In lse,
                                       std::span<const kernels::Heads> gradients);

}  // namespace meshgrad::cuda
