// What a timed dry run is told of the kernels whose time does not follow from their tensors' bytes alone.
#include "meshgrad/kernels/internal/kernel_work.h"

#include <algorithm>

#include "meshgrad/kernels/internal/attention_blocks.h"
#include "meshgrad/kernels/internal/convolution.h"
#include "meshgrad/kernels/internal/fused_matmul.h"
#include "meshgrad/runtime/internal/dry_observer.h"

namespace meshgrad::kernels {
namespace {

using internal::dry_observer;
using internal::KernelWork;

double real(std::int64_t count) { return static_cast<double>(count); }

KernelWork work_of(const Product& p, In a, Out out) {
  const double results = real(p.batch) * real(p.m) * real(p.n);
  const double operands = real(p.batch) * real(p.k) * real(p.m + p.n);
  return {
      .kernel = "matmul",
      .dtype = a.dtype(),
      .bytes = operands * real(element_size(a.dtype())) + (p.adds ? 2 : 1) * results * real(element_size(out.dtype())),
      .flops = 2 * results * real(p.k),
      .values = results};
}

// A CPU without 16-bit instructions convolves float32 copies, which count towards the peak of memory. The machine that
// is planned for may be such a one, whatever this one is.
void count_widened_copies(std::initializer_list<DenseTensor> tensors) {
  std::vector<DenseTensor> copies;
  for (const DenseTensor& tensor : tensors) {
    if (tensor.defined() && tensor.device() == Device::kCpu && internal::is_narrow(tensor.dtype()))
      copies.push_back(internal::empty_buffer(tensor.shape(), DType::kFloat32, Device::kCpu));
  }
}

void describe_matmul(const Product& product, In a, In /*b*/, In /*bias*/, Out out) {
  dry_observer->on_kernel(work_of(product, a, out));
}

void describe_fused_matmul(const Product& product, In a, In b, const Epilogue& epilogue, Out out) {
  if (a.device() == Device::kCpu) return matmul_then_epilogue(product, a, b, epilogue, out);
  KernelWork work = work_of(product, a, out);
  DeviceCheck others("");
  others(epilogue);
  work.bytes += real(others.bytes());
  dry_observer->on_kernel(work);
}

// Each pass is a product, whose operands it reads without unfolding them.
void describe_convolution(const Convolution& call) {
  count_widened_copies({call.x, call.weight, call.y, call.bias});
  DeviceCheck tensors("");
  tensors(call);
  dry_observer->on_kernel({.kernel = "matmul",
                           .dtype = call.dtype(),
                           .bytes = real(tensors.bytes() + (call.adds ? call.written().nbytes() : 0)),
                           .flops = 2 * real(call.y.shape().numel(0, 3)) * real(call.weight.numel()),
                           .values = real(call.written().numel())});
}

// The gradient of an activation costs much more for each byte than a sum does.
void describe_binary(Binary op, In a, In b, Out out) {
  dry_observer->on_kernel(
      {is_gradient(op) ? "unary_grad" : "binary", a.dtype(), real(a.nbytes() + b.nbytes() + out.nbytes())});
}

// The scores of one head of one sequence, from the middle query of each of some equal runs. Documents and lengths are
// data, so they are taken to hide nothing.
double scores_of_a_head(const Attention& a) {
  constexpr std::int64_t kRuns = 32;
  const Band band(a);
  double scores = 0;
  for (std::int64_t run = 0; run < kRuns; ++run) {
    const Range queries{a.q.positions() * run / kRuns, a.q.positions() * (run + 1) / kRuns};
    const std::int64_t middle = queries.first + queries.size() / 2;
    scores += real(queries.size()) * real(band.keys_seen({middle, middle + 1}, {0, a.keys()}).size());
  }
  return scores;
}

// Forward has one product of each size with every score. Backward has three of q's and two of v's, and moves the
// gradients too.
void describe_attention(const Attention& a, bool is_backward) {
  const double scores = real(a.q.batch()) * real(a.q.heads()) * scores_of_a_head(a);
  const double rows = real(a.q.batch()) * real(a.q.positions() * a.q.heads() + a.keys() * a.k.heads());
  const DType dtype = a.q.tensor.dtype();
  dry_observer->on_kernel(
      {.kernel = "attention",
       .dtype = dtype,
       .bytes = (is_backward ? 2 : 1) * rows * real((a.q.size() + a.v.size()) * element_size(dtype)),
       .flops = 2 * scores * real(is_backward ? 3 * a.q.size() + 2 * a.v.size() : a.q.size() + a.v.size()),
       .values = scores});
}

const bool kDescribed =
    matmul.describe(describe_matmul) && fused_matmul.describe(describe_fused_matmul) &&
    convolve.describe(describe_convolution) && binary.describe(describe_binary) &&
    attention.describe([](const Attention& a, Out, const Statistics&) { describe_attention(a, false); }) &&
    attention_grad.describe([](const Attention& a, In, In, const Statistics&, const Heads&, const Heads&,
                               const Heads&) { describe_attention(a, true); });

}  // namespace

std::vector<std::string_view> names_of_work() {
  constexpr std::string_view kToldOfAsOthers[] = {"fused_matmul", "convolve", "attention_grad"};
  std::vector<std::string_view> names{"copy", "unary_grad"};
  for (const KernelEntry* kernel = KernelEntry::first(); kernel != nullptr; kernel = kernel->next) {
    if (std::ranges::count(kToldOfAsOthers, kernel->name) == 0) names.emplace_back(kernel->name);
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace meshgrad::kernels
