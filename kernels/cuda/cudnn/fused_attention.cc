// The only source that includes cuDNN's frontend, which is slow to compile.
#include "meshgrad/kernels/cuda/cudnn/fused_attention.h"

#include <cudnn_frontend.h>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::cuda {
namespace {

namespace fe = cudnn_frontend;
using internal::fail;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

void check_cudnn(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS) fail(call, " failed: ", cudnnGetErrorString(status));
}

// False if the status only says that cuDNN cannot do this.
bool is_supported(fe::error_t status, const char* step) {
  if (status.is_good()) return true;
  using enum fe::error_code_t;
  const fe::error_code_t code = status.get_code();
  if (code == GRAPH_NOT_SUPPORTED || code == HEURISTIC_QUERY_FAILED || code == GRAPH_EXECUTION_PLAN_CREATION_FAILED) {
    return false;
  }
  fail("attention: cuDNN failed to ", step, " its graph (MESHGRAD_CUDA_NO_CUDNN=1 avoids it): ", status.get_message());
}

cudnnHandle_t shared_handle(cudaStream_t stream) {
  static cudnnHandle_t handle = nullptr;
  if (handle == nullptr) check_cudnn(cudnnCreate(&handle), "cudnnCreate");
  check_cudnn(cudnnSetStream(handle, stream), "cudnnSetStream");
  return handle;
}

class Graph final : public FusedAttention {
 public:
  explicit Graph(const FusedAttentionProblem& problem) : problem_(problem) {
    graph_.set_io_data_type(problem.dtype == DType::kFloat16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (problem.backward) {
      // Otherwise dq is summed with atomics, and differs from run to run.
      const auto options = common_options<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(true);
      const auto [dq, dk, dv] = graph_.sdpa_backward(input(kQuery), input(kKey), input(kValue), input(kOut),
                                                     input(kOutGrad), input(kLogSumExp), options);
      lay_out(dq->set_output(true), kQueryGrad);
      lay_out(dk->set_output(true), kKeyGrad);
      lay_out(dv->set_output(true), kValueGrad);
    } else {
      const auto options = common_options<fe::graph::SDPA_attributes>().set_generate_stats(true);
      const auto [out, log_sum_exp] = graph_.sdpa(input(kQuery), input(kKey), input(kValue), options);
      lay_out(out->set_output(true), kOut);
      lay_out(log_sum_exp->set_output(true), kLogSumExp);
    }
  }

  bool is_within_limits() { return is_supported(graph_.validate(), "validate"); }

  bool prepare(cudaStream_t stream) override {
    handle_ = shared_handle(stream);
    return is_supported(graph_.build_operation_graph(handle_), "lower") &&
           is_supported(graph_.create_execution_plans({fe::HeurMode_t::A}), "plan") &&
           is_supported(graph_.check_support(), "check") && is_supported(graph_.build_plans(), "compile") &&
           is_supported(graph_.get_workspace_size(workspace_bytes_), "measure");
  }

  std::int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const std::array<void*, kRoles>& tensors, void* workspace) const override {
    std::unordered_map<std::int64_t, void*> by_id;
    for (int role = 0; role < (problem_.backward ? kRoles : kOutGrad); ++role) by_id[id_of(role)] = tensors[role];
    fe::error_t status = graph_.execute(handle_, by_id, workspace);
    if (status.is_bad()) fail("attention: cuDNN failed (MESHGRAD_CUDA_NO_CUDNN=1 avoids it): ", status.get_message());
  }

 private:
  static std::int64_t id_of(int role) { return role + 1; }

  template <class Options>
  Options common_options() const {
    Options options;
    options.set_name("attention").set_attn_scale(problem_.scale);
    options.set_causal_mask(problem_.diagonal == Diagonal::kTopLeft);
    options.set_causal_mask_bottom_right(problem_.diagonal == Diagonal::kBottomRight);
    return options;
  }

  void lay_out(fe::graph::Tensor_attributes& tensor, Role role) const {
    const auto& [sizes, strides] = problem_.layouts[role];
    tensor.set_uid(id_of(role)).set_dim({sizes.begin(), sizes.end()}).set_stride({strides.begin(), strides.end()});
    if (role == kLogSumExp) tensor.set_data_type(fe::DataType_t::FLOAT);
  }

  Tensor input(Role role) {
    fe::graph::Tensor_attributes tensor;
    lay_out(tensor.set_name("input" + std::to_string(role)), role);
    return graph_.tensor(tensor);
  }

  FusedAttentionProblem problem_;
  fe::graph::Graph graph_;
  cudnnHandle_t handle_ = nullptr;
  std::int64_t workspace_bytes_ = 0;
};

}  // namespace
}  // namespace meshgrad::cuda

meshgrad::cuda::FusedAttention* meshgrad_describe_fused_attention(
    const meshgrad::cuda::FusedAttentionProblem& problem) {
  auto graph = std::make_unique<meshgrad::cuda::Graph>(problem);
  return graph->is_within_limits() ? graph.release() : nullptr;
}
