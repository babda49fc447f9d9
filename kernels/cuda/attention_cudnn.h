// cuDNN's fused attention, with the contracts of kernels::attention and kernels::attention_grad. False means that
// nothing was done, and the portable path must run: cuDNN is absent or turned off, or the call is beyond its limits.
#pragma once

#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad::cuda {

bool cudnn_attention(const kernels::Attention& attention, kernels::Out out, kernels::Out lse);

bool cudnn_attention_grad(const kernels::Attention& attention, kernels::In g, kernels::In out, kernels::In lse,
                          const kernels::Heads& dq, const kernels::Heads& dk, const kernels::Heads& dv);

}  // namespace meshgrad::cuda
