#include "meshgrad/eager/ops/softmax.h"

#include "meshgrad/eager/internal/op_kit.h"
#include "meshgrad/kernels/internal/softmax.h"

namespace meshgrad {
namespace {

struct SoftmaxKey {
  int dim;
};

// Inputs: the output's gradient, and the output.
template <bool kLog>
struct SoftmaxGradOp {
  static constexpr std::string_view kName = kLog ? "log_softmax_backward" : "softmax_backward";
  static constexpr OpTraits kTraits = internal::kSavesInputs;
  SoftmaxKey key;

  static Rule rule(const SoftmaxKey& key, Specs in) { return Rule::pointwise(in).keep_whole(key.dim).linear_in({0}); }
  void run(const Launch& launch) const {
    kernels::softmax_grad(launch.in(0), launch.in(1), key.dim, kLog, launch.out(0));
  }
  TensorList composite(const TensorList& in) const {
    const DistTensor& g = in[0];
    const DistTensor& y = in[1];
    return {kLog ? g - exp(y) * sum(g, key.dim, true) : y * (g - sum(g * y, key.dim, true))};
  }
};

template <bool kLog>
struct SoftmaxOp {
  static constexpr std::string_view kName = kLog ? "log_softmax" : "softmax";
  static constexpr OpTraits kTraits = internal::kSavesOutputs;
  SoftmaxKey key;

  static Rule rule(const SoftmaxKey& key, Specs in) {
    internal::require_float(in);
    return Rule::pointwise(in).keep_whole(key.dim);
  }
  void run(const Launch& launch) const { kernels::softmax(launch.in(0), key.dim, kLog, launch.out(0)); }
  Grads grad(const GradContext& ctx) const { return {apply(SoftmaxGradOp<kLog>{key}, ctx.grad(0), ctx.output(0))}; }
};

template <bool kLog>
DistTensor normalise(const DistTensor& x, int dim) {
  if (x.ndim() == 0) return reshape(normalise<kLog>(reshape(x, {1}), dim), {});
  return apply(SoftmaxOp<kLog>{{internal::wrap_dim(dim, x.ndim(), SoftmaxOp<kLog>::kName)}}, x);
}

}  // namespace

DistTensor softmax(const DistTensor& x, int dim) { return normalise<false>(x, dim); }
DistTensor log_softmax(const DistTensor& x, int dim) { return normalise<true>(x, dim); }

}  // namespace meshgrad
