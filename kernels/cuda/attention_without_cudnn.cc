// Takes the place of attention_cudnn.cc in builds that have no cuDNN.
#include "meshgrad/kernels/cuda/attention_cudnn.h"

namespace meshgrad::cuda {

bool cudnn_attention(const kernels::Attention& /*attention*/, kernels::Out /*out*/, kernels::Out /*lse*/) {
  return false;
}

bool cudnn_attention_grad(const kernels::Attention& /*attention*/, kernels::In /*g*/, kernels::In /*out*/,
                          kernels::In /*lse*/, const kernels::Heads& /*dq*/, const kernels::Heads& /*dk*/,
                          const kernels::Heads& /*dv*/) {
  return false;
}

}  // namespace meshgrad::cuda
