#include "meshgrad/kernels/cuda/attention_cudnn.h"

#include <dlfcn.h>

#include <cmath>
#include <map>
#include <memory>
#include <string>

#include "meshgrad/runtime/cuda/context.h"
#include "meshgrad/runtime/internal/settings.h"

namespace meshgrad::cuda {
namespace {

using kernels::Attention;
using kernels::Heads;
using kernels::In;
using kernels::Out;
using Describe = decltype(&meshgrad_describe_fused_attention);

// Each new shape costs cuDNN a compilation. A program whose shapes keep changing is better off without it.
constexpr std::size_t kMostGraphs = 256;

Describe load_cudnn() {
  Dl_info self{};
  if (internal::switch_setting("MESHGRAD_CUDA_NO_CUDNN") || dladdr(reinterpret_cast<void*>(&load_cudnn), &self) == 0) {
    return nullptr;
  }
  const std::string own = self.dli_fname;
  void* library = dlopen((own.substr(0, own.rfind('/') + 1) + "libmeshgrad_cudnn.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  return library != nullptr ? reinterpret_cast<Describe>(dlsym(library, "meshgrad_describe_fused_attention")) : nullptr;
}

std::optional<Diagonal> diagonal_of(const Attention& attention) {
  const std::int64_t keys = attention.k.positions();
  if (!attention.causal || attention.query_offset >= keys - 1) return Diagonal::kNone;
  if (attention.query_offset == 0) return Diagonal::kTopLeft;
  if (attention.query_offset > 0 && attention.query_offset == keys - attention.q.positions()) {
    return Diagonal::kBottomRight;
  }
  return std::nullopt;
}

bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; }

bool run(const std::optional<CudnnCall>& call) {
  if (!call) return false;
  static const Describe describe = load_cudnn();
  if (describe == nullptr) return false;
  // Never destroyed: by then cuDNN may have been unloaded.
  static auto* const graphs = new std::map<FusedAttentionProblem, std::unique_ptr<FusedAttention>>;
  auto found = graphs->find(call->problem);
  if (found == graphs->end()) {
    if (graphs->size() == kMostGraphs) return false;
    std::unique_ptr<FusedAttention> graph(describe(call->problem));
    if (graph && !graph->prepare(compute_stream())) graph.reset();
    found = graphs->emplace(call->problem, std::move(graph)).first;
  }
  if (!found->second) return false;
  const DenseTensor workspace = DenseTensor::empty({found->second->workspace_bytes()}, DType::kUInt8, Device::kCuda);
  found->second->run(call->tensors, workspace.raw_data());
  after_launch("cuDNN's attention");
  return true;
}

}  // namespace

std::optional<CudnnCall> as_cudnn_call(const Attention& attention, In out, In lse, std::span<const Heads> gradients) {
  const std::optional<Diagonal> diagonal = diagonal_of(attention);
  const auto scale = static_cast<float>(attention.scale);
  // cuDNN's dropout would draw other bits than the CPU's, and a mask may hide all of a query's keys.
  if (element_size(out.dtype()) != 2 || attention.dropout != 0 || attention.mask.defined() || !diagonal ||
      !std::isfinite(scale) || scale <= 0 || !is_aligned(lse.raw_data())) {
    return std::nullopt;
  }
  CudnnCall call{{out.dtype(), !gradients.empty(), *diagonal, scale, {}}, {}};
  bool fits = true;
  const auto add = [&](int role, const Heads& x) {
    call.problem.layouts[role] = {{x.batch(), x.heads(), x.positions(), x.size()},
                                  {x.batch_stride(), x.head_stride(), x.position_stride(), 1}};
    call.tensors[role] = static_cast<std::byte*>(x.tensor.raw_data()) + x.first() * element_size(out.dtype());
    fits = fits && x.tensor.numel() > 0 && x.size() % 8 == 0 && is_aligned(call.tensors[role]);
  };
  add(kQuery, attention.q);
  add(kKey, attention.k);
  add(kValue, attention.v);
  add(kOut, {out});
  for (int i = 0; i < std::ssize(gradients); ++i) add(kOutGrad + i, gradients[i]);
  const Heads& q = attention.q;
  call.problem.layouts[kLogSumExp] = {{q.batch(), q.heads(), q.positions(), 1},
                                      {q.heads() * q.positions(), q.positions(), 1, 1}};
  call.tensors[kLogSumExp] = lse.raw_data();
  return fits ? std::optional(call) : std::nullopt;
}

bool cudnn_attention(const Attention& attention, Out out, Out lse) {
  return run(as_cudnn_call(attention, out, lse, {}));
}

bool cudnn_attention_grad(const Attention& attention, In g, In out, In lse, const Heads& dq, const Heads& dk,
                          const Heads& dv) {
  return run(as_cudnn_call(attention, out, lse, std::array{Heads{g}, dq, dk, dv}));
}

}  // namespace meshgrad::cuda
