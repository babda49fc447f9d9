// The interface of libmeshgrad_cudnn.so. It is a library of its own so that the back end loads on hosts without cuDNN.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "meshgrad/runtime/dtype.h"

namespace meshgrad::cuda {

// The tensors of one call. The forward pass has those before kOutGrad.
enum Role : std::uint8_t { kQuery, kKey, kValue, kOut, kLogSumExp, kOutGrad, kQueryGrad, kKeyGrad, kValueGrad, kRoles };

// Which corner of the score matrix the causal diagonal passes through.
enum class Diagonal : std::uint8_t { kNone, kTopLeft, kBottomRight };

// All that cuDNN's choice of kernels depends on.
struct FusedAttentionProblem {
  // In cuDNN's order: batch, head, position, size.
  struct Layout {
    std::array<std::int64_t, 4> sizes;
    std::array<std::int64_t, 4> strides;
    auto operator<=>(const Layout&) const = default;
  };
  auto operator<=>(const FusedAttentionProblem&) const = default;

  DType dtype;
  bool backward;
  Diagonal diagonal;
  float scale;
  std::array<Layout, kRoles> layouts;
};

class FusedAttention {
 public:
  virtual ~FusedAttention() = default;
  // Finds and compiles kernels for this GPU. False if cuDNN has none.
  virtual bool prepare(cudaStream_t stream) = 0;
  virtual std::int64_t workspace_bytes() const = 0;
  virtual void run(const std::array<void*, kRoles>& tensors, void* workspace) const = 0;
};

}  // namespace meshgrad::cuda

// A new graph, which the caller owns, or null if the problem is beyond cuDNN's limits.
extern "C" [[gnu::visibility("default")]] meshgrad::cuda::FusedAttention* meshgrad_describe_fused_attention(
    const meshgrad::cuda::FusedAttentionProblem& problem);
