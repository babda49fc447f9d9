// cuDNN has no double. Its real frontend can still check a graph's sizes, strides and options without a GPU.
#include <gtest/gtest.h>

#include <memory>

#include "meshgrad/kernels/cuda/attention_cudnn.h"

namespace meshgrad::cuda {
namespace {

// Causal self-attention on a packed [batch, positions, heads, 3, size].
struct Packed {
  Packed(std::int64_t size, DType dtype)
      : qkv(DenseTensor::empty({2, 96, 4, 3, size}, dtype)), out(DenseTensor::empty({2, 96, 4, size}, dtype)) {}

  bool is_accepted(bool backward) const {
    const std::array<kernels::Heads, 4> gradients{{{out}, {qkv, 0}, {qkv, 1}, {qkv, 2}}};
    const auto call = as_cudnn_call(attention, out, lse, std::span(gradients).first(backward ? 4 : 0));
    return call && std::unique_ptr<FusedAttention>(meshgrad_describe_fused_attention(call->problem));
  }

  DenseTensor qkv;
  DenseTensor out;
  DenseTensor lse = DenseTensor::empty({2, 4, 96}, DType::kFloat32);
  kernels::Attention attention{.q = {qkv, 0}, .k = {qkv, 1}, .v = {qkv, 2}, .scale = 0.125, .causal = true};
};

TEST(CudnnGraph, GptsAttentionIsAcceptedInBothDirections) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    EXPECT_TRUE(Packed(64, dtype).is_accepted(false));
    EXPECT_TRUE(Packed(64, dtype).is_accepted(true));
  }
}

TEST(CudnnGraph, PackedPartsBecomeOffsetsAndStrides) {
  const Packed packed(64, DType::kBFloat16);
  const CudnnCall call = as_cudnn_call(packed.attention, packed.out, packed.lse, {}).value();
  EXPECT_EQ(call.tensors[kValue], packed.qkv.data<BFloat16>() + 128);
  EXPECT_EQ(call.problem.layouts[kValue].sizes, (std::array<std::int64_t, 4>{2, 4, 96, 64}));
  EXPECT_EQ(call.problem.layouts[kValue].strides, (std::array<std::int64_t, 4>{96 * 768, 192, 768, 1}));
}

TEST(CudnnGraph, CallsBeyondItsLimitsAreLeftToThePortablePath) {
  EXPECT_FALSE(Packed(64, DType::kFloat32).is_accepted(false));
  EXPECT_FALSE(Packed(20, DType::kBFloat16).is_accepted(false));
  EXPECT_FALSE(Packed(512, DType::kBFloat16).is_accepted(true));
  Packed dropped(64, DType::kBFloat16);
  dropped.attention.dropout = 0.1;
  EXPECT_FALSE(dropped.is_accepted(false));
  Packed shifted(64, DType::kBFloat16);
  shifted.attention.query_offset = 5;
  EXPECT_FALSE(shifted.is_accepted(false));
}

}  // namespace
}  // namespace meshgrad::cuda
