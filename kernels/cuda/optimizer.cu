// Kernels over lists of tensors. The list is uploaded as a table, every tensor is cut into chunks, and a block takes a
// chunk at a time. Sums are made for each chunk and then for each tensor, both in a fixed order.
#include <vector>

#include "meshgrad/kernels/cuda/team.cuh"
#include "meshgrad/kernels/internal/optimizer.h"

namespace meshgrad::cuda {
namespace {

using kernels::In;
using kernels::Out;
using kernels::Update;

constexpr int64_t kChunk = 8192;
constexpr int N = 4;

enum class Rule : std::uint8_t { kSgd, kAdamW, kLambMoments, kLambApply, kSumSquares, kScale };

// Floats whose dtype is known only at run time. W is their wide type.
struct Floats {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class W>
  __device__ __forceinline__ Pack<W, N> read(Piece<N> piece) const {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype == DType::kFloat16) return unpack(load(static_cast<const Float16*>(data), piece));
      if (dtype == DType::kBFloat16) return unpack(load(static_cast<const BFloat16*>(data), piece));
    }
    return unpack(load(static_cast<const W*>(data), piece));
  }

  template <class W>
  __device__ __forceinline__ void write(Piece<N> piece, const Pack<W, N>& values) const {
    if constexpr (std::is_same_v<W, float>) {
      if (dtype == DType::kFloat16) return store(static_cast<Float16*>(data), piece, values);
      if (dtype == DType::kBFloat16) return store(static_cast<BFloat16*>(data), piece, values);
    }
    store(static_cast<W*>(data), piece, values);
  }
};

Floats floats_of(const DenseTensor& tensor) { return {elements(tensor), tensor.dtype()}; }

struct Slot {
  int64_t size = 0;
  Floats value;    // the master if there is one
  Floats rounded;  // the parameter if there is a master
  Floats grad;
  void* first = nullptr;
  void* second = nullptr;
  double* steps = nullptr;
  double lr = 0;
  double decay = 0;
  int64_t first_chunk = 0;
  // Set on the device: 1 / (1 - beta^t) for each moment.
  double corrections[2] = {};
};

struct Table {
  Slot* slots = nullptr;
  int64_t count = 0;
  int64_t chunks = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  const double* factor = nullptr;

  __device__ double scale() const { return factor != nullptr ? *factor : 1; }
  __device__ bool skipped() const { return !std::isfinite(scale()); }

  // The last slot that starts at or before the chunk, which passes over empty ones.
  __device__ const Slot& slot_of(int64_t chunk) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (slots[middle].first_chunk <= chunk ? low : high) = middle;
    }
    return slots[low];
  }
};

// A thread for each slot does what the update needs only once. `norms` holds LAMB's sums, or is null.
__global__ void prepare_kernel(Table table, bool advance, const double* norms) {
  if (table.skipped()) return;
  for (int64_t i = first_item(); i < table.count; i += item_step()) {
    Slot& slot = table.slots[i];
    const double t = (slot.steps != nullptr ? *slot.steps : 0) + 1;
    if (advance && slot.steps != nullptr) *slot.steps = t;
    slot.corrections[0] = 1 / (1 - std::pow(table.beta1, t));
    slot.corrections[1] = 1 / (1 - std::pow(table.beta2, t));
    if (norms != nullptr && norms[2 * i] != 0 && norms[2 * i + 1] != 0) {
      slot.lr *= std::sqrt(norms[2 * i]) / std::sqrt(norms[2 * i + 1]);
    }
  }
}

// A slot in registers, with its numbers in the wide type. Each rule handles one piece.
template <class W>
struct Updater {
  using Values = Pack<W, N>;

  Floats value;
  Floats rounded;
  Floats grad;
  W* first;
  W* second;
  W scale;
  W lr;
  W decay;
  W eps;
  W betas[2];
  W complements[2];
  W corrections[2];

  __device__ Updater(const Table& table, const Slot& slot)
      : value(slot.value),
        rounded(slot.rounded),
        grad(slot.grad),
        first(static_cast<W*>(slot.first)),
        second(static_cast<W*>(slot.second)),
        scale(W(table.scale())),
        lr(W(slot.lr)),
        decay(W(slot.decay)),
        eps(W(table.eps)),
        betas{W(table.beta1), W(table.beta2)},
        complements{W(1 - table.beta1), W(1 - table.beta2)},
        corrections{W(slot.corrections[0]), W(slot.corrections[1])} {}

  __device__ __forceinline__ void descend(Piece<N> piece, Values p, const Values& direction) const {
    unrolled<N>([&](int j) { p[j] -= lr * direction[j]; });
    value.write(piece, p);
    if (rounded.data != nullptr) rounded.write(piece, p);
  }

  __device__ __forceinline__ void sgd(Piece<N> piece) const {
    const Values momentum = first != nullptr ? unpack(load(first, piece)) : Values{};
    const Values p = value.read<W>(piece);
    Values d = grad.read<W>(piece);
    unrolled<N>([&](int j) { d[j] = betas[0] * momentum[j] + (d[j] * scale + decay * p[j]); });
    if (first != nullptr) store(first, piece, d);
    descend(piece, p, d);
  }

  template <Rule kRule>
  __device__ __forceinline__ void adam(Piece<N> piece, Pack<double, 2>& sums) const {
    Values m = unpack(load(first, piece));
    Values v = unpack(load(second, piece));
    const Values p = value.read<W>(piece);
    if constexpr (kRule != Rule::kLambApply) {
      const Values grads = grad.read<W>(piece);
      unrolled<N>([&](int j) {
        const W g = grads[j] * scale;
        m[j] = betas[0] * m[j] + complements[0] * g;
        v[j] = betas[1] * v[j] + complements[1] * g * g;
      });
      store(first, piece, m);
      store(second, piece, v);
    }
    Values u;
    unrolled<N>([&](int j) { u[j] = m[j] * corrections[0] / (std::sqrt(v[j] * corrections[1]) + eps) + decay * p[j]; });
    if constexpr (kRule == Rule::kLambMoments) {
      add_squares(sums[0], p, piece);
      add_squares(sums[1], u, piece);
    } else {
      descend(piece, p, u);
    }
  }

  template <Rule kRule>
  __device__ __forceinline__ void apply(Piece<N> piece, Pack<double, 2>& sums) const {
    if constexpr (kRule == Rule::kSgd) {
      sgd(piece);
    } else if constexpr (kRule == Rule::kSumSquares) {
      add_squares(sums[0], value.read<W>(piece), piece);
    } else if constexpr (kRule == Rule::kScale) {
      Values values = value.read<W>(piece);
      unrolled<N>([&](int j) { values[j] *= scale; });
      value.write(piece, values);
    } else {
      adam<kRule>(piece, sums);
    }
  }

  static __device__ __forceinline__ void add_squares(double& sum, const Values& values, Piece<N> piece) {
    unrolled<N>([&](int j) { sum += piece.has(j) ? static_cast<double>(values[j]) * values[j] : 0; });
  }
};

// Takes the chunks whose wide type is W. Rules that sum write partial[chunks].
template <Rule kRule, class W>
__global__ void __launch_bounds__(kBlock, 1) chunks_kernel(Table table, Pack<double, 2>* partial) {
  const bool skipped = kRule != Rule::kScale && table.skipped();
  for (int64_t chunk = blockIdx.x; chunk < table.chunks; chunk += gridDim.x) {
    const Slot& slot = table.slot_of(chunk);
    if ((slot.value.dtype == DType::kFloat64) != std::is_same_v<W, double>) continue;
    const Updater<W> updater(table, slot);
    const int64_t begin = (chunk - slot.first_chunk) * kChunk;
    const int64_t end = skipped ? 0 : lesser(begin + kChunk, slot.size);
    Pack<double, 2> sums{};
    for (int64_t i = begin + threadIdx.x * N; i < end; i += kBlock * N)
      updater.template apply<kRule>(piece_at<N>(i, end), sums);
    if constexpr (kRule == Rule::kLambMoments || kRule == Rule::kSumSquares) {
      sums = team_reduce(sums, Plus{});
      if (threadIdx.x == 0) partial[chunk] = sums;
    }
  }
}

// A team adds up a slot's chunks into out[slots, width].
__global__ void sum_chunks_kernel(Table table, const Pack<double, 2>* partial, int64_t width, double* out) {
  for (int64_t i = first_row(); i < table.count; i += row_step()) {
    const Slot& slot = table.slots[i];
    Pack<double, 2> sums{};
    for (int64_t chunk = threadIdx.x; chunk < ceil_div(slot.size, kChunk); chunk += blockDim.x) {
      sums = Plus{}(sums, partial[slot.first_chunk + chunk]);
    }
    sums = team_reduce(sums, Plus{});
    if (threadIdx.x < width) out[i * width + threadIdx.x] = threadIdx.x == 0 ? sums[0] : sums[1];
  }
}

// `norms` is what the rule reads or writes beside its slots, if anything.
template <Rule kRule>
void run_rule(const char* name, std::vector<Slot> slots, Table table, const DenseTensor& norms = {}) {
  constexpr bool kSums = kRule == Rule::kLambMoments || kRule == Rule::kSumSquares;
  if (slots.empty()) return;
  bool floats = false;
  bool doubles = false;
  for (Slot& slot : slots) {
    slot.first_chunk = table.chunks;
    table.chunks += ceil_div(slot.size, kChunk);
    (slot.value.dtype == DType::kFloat64 ? doubles : floats) = true;
  }
  table.count = static_cast<int64_t>(slots.size());
  const DenseTensor uploaded = upload(slots.data(), table.count * static_cast<int64_t>(sizeof(Slot)));
  table.slots = elements<Slot>(uploaded);
  if constexpr (kRule != Rule::kSumSquares && kRule != Rule::kScale) {
    launch(name, prepare_kernel, grid_for(table.count), table, !kSums, kSums ? nullptr : elements<double>(norms));
  }
  const DenseTensor sums = kSums ? scratch<Pack<double, 2>>(table.chunks) : DenseTensor();
  auto* partial = elements<Pack<double, 2>>(sums);
  if (floats) launch(name, chunks_kernel<kRule, float>, {table.chunks}, table, partial);
  if (doubles) launch(name, chunks_kernel<kRule, double>, {table.chunks}, table, partial);
  if constexpr (kSums) {
    launch(name, sum_chunks_kernel, team_grid(table.count, kWarp), table, partial, norms.numel() / table.count,
           elements<double>(norms));
  }
}

template <Rule kRule>
void run_update(const char* name, const Update& update, const DenseTensor& norms = {}) {
  std::vector<Slot> slots;
  slots.reserve(update.slots.size());
  for (const kernels::UpdateSlot& slot : update.slots) {
    const bool master = slot.master.defined();
    slots.push_back({slot.parameter.numel(), floats_of(master ? slot.master : slot.parameter),
                     master ? floats_of(slot.parameter) : Floats{}, floats_of(slot.grad), elements(slot.first),
                     elements(slot.second), elements<double>(slot.steps), slot.lr, slot.weight_decay});
  }
  const Table table{
      .beta1 = update.beta1, .beta2 = update.beta2, .eps = update.eps, .factor = elements<double>(update.grad_scale)};
  run_rule<kRule>(name, std::move(slots), table, norms);
}

std::vector<Slot> slots_of(std::span<const DenseTensor> tensors) {
  std::vector<Slot> slots;
  slots.reserve(tensors.size());
  for (const DenseTensor& tensor : tensors) slots.push_back({tensor.numel(), floats_of(tensor)});
  return slots;
}

void sgd_on_cuda(const Update& update) { run_update<Rule::kSgd>("sgd", update); }
void adamw_on_cuda(const Update& update) { run_update<Rule::kAdamW>("adamw", update); }
void lamb_moments_on_cuda(const Update& update, Out norms) {
  run_update<Rule::kLambMoments>("lamb_moments", update, norms);
}
void lamb_apply_on_cuda(const Update& update, In norms) { run_update<Rule::kLambApply>("lamb_apply", update, norms); }

void sum_squares_on_cuda(std::span<const DenseTensor> tensors, Out out) {
  run_rule<Rule::kSumSquares>("sum_squares", slots_of(tensors), {}, out);
}

void scale_all_on_cuda(std::span<const DenseTensor> tensors, In factor) {
  run_rule<Rule::kScale>("scale_all", slots_of(tensors), {.factor = elements<double>(factor)});
}

[[maybe_unused]] const bool kAdded = kernels::sgd.implement(Device::kCuda, sgd_on_cuda) &&
                                     kernels::adamw.implement(Device::kCuda, adamw_on_cuda) &&
                                     kernels::lamb_moments.implement(Device::kCuda, lamb_moments_on_cuda) &&
                                     kernels::lamb_apply.implement(Device::kCuda, lamb_apply_on_cuda) &&
                                     kernels::sum_squares.implement(Device::kCuda, sum_squares_on_cuda) &&
                                     kernels::scale_all.implement(Device::kCuda, scale_all_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
