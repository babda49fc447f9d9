// A thread draws the Philox blocks of one pack at a time, by the pack's global index.
#include <numbers>

#include "meshgrad/kernels/cuda/draw.cuh"
#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/random.h"

namespace meshgrad::cuda {
namespace {

using kernels::Draw;
using kernels::In;
using kernels::Out;
using kernels::RandomBlock;

// Whole Philox blocks.
template <class T>
inline constexpr int kDrawn = sizeof(T) == 2 ? 8 : 4;

// A shard's place among the global indices of a draw.
template <int N>
struct Box {
  kernels::RandomKey key;
  int64_t corner;
  Runs<1, N> runs;

  __device__ std::uint64_t index_of(const typename Runs<1, N>::Place& at) const {
    return static_cast<std::uint64_t>(corner + at.offsets[0] + at.piece.first);
  }
};

template <int N>
Box<N> box_of(const Draw& draw, const Shape& shape) {
  Dims<1> dims;
  int64_t corner = 0;
  for (int d = 0; d < shape.ndim(); ++d) {
    const int64_t stride = draw.shape.numel(d + 1, draw.shape.ndim());
    dims.push({shape[d], {stride}});
    corner += draw.offset[d] * stride;
  }
  return {draw.key, corner, Runs<1, N>(dims)};
}

template <class T, int N = kDrawn<T>>
__global__ void uniform_kernel(const __grid_constant__ Box<N> box, T* out) {
  constexpr int kBits = std::is_same_v<T, BFloat16> ? 8 : (std::is_same_v<T, Float16> ? 11 : 24);
  for (int64_t i = first_item(); i < box.runs.items; i += item_step()) {
    const auto at = box.runs.place(i);
    const auto words = draw_words<N>(box.key, box.index_of(at));
    Pack<Wide<T>, N> values;
    unrolled<N>([&](int j) { values[j] = kernels::unit_interval(words[j], kBits); });
    store(out + at.dense, at.piece, values);
  }
}

// Replaces the words by the bits of four standard normal floats.
__device__ __attribute__((noinline)) RandomBlock box_muller(RandomBlock block) {
  constexpr float kTurn = 2 * std::numbers::pi_v<float>;
  Pack<float, 4> normal;
  unrolled<2>([&](int j) {
    const float radius = std::sqrt(-2 * std::log(1 - kernels::unit_interval(block.words[2 * j])));
    const float angle = kTurn * kernels::unit_interval(block.words[2 * j + 1]);
    normal[2 * j] = radius * std::cos(angle);
    normal[2 * j + 1] = radius * std::sin(angle);
  });
  memcpy(&block, &normal, sizeof(block));
  return block;
}

template <class T, int N = kDrawn<T>>
__global__ void normal_kernel(const __grid_constant__ Box<N> box, Wide<T> mean, Wide<T> deviation, T* out) {
  for (int64_t i = first_item(); i < box.runs.items; i += item_step()) {
    const auto at = box.runs.place(i);
    const auto words = draw_words<N>(box.key, box.index_of(at), [](RandomBlock block) { return box_muller(block); });
    Pack<float, N> normal;
    memcpy(&normal, &words, sizeof(normal));
    Pack<Wide<T>, N> values;
    unrolled<N>([&](int j) { values[j] = mean + deviation * normal[j]; });
    store(out + at.dense, at.piece, values);
  }
}

__global__ void integers_kernel(const __grid_constant__ Box<1> box, std::uint64_t low, std::uint64_t range,
                                int64_t* out) {
  for (int64_t i = first_item(); i < box.runs.items; i += item_step()) {
    const RandomBlock block = kernels::philox(box.key, box.index_of(box.runs.place(i)));
    out[i] = static_cast<int64_t>(low + (std::uint64_t{block.words[1]} << 32 | block.words[0]) % range);
  }
}

template <class T, int N = kDrawn<T>>
__global__ void dropout_kernel(const __grid_constant__ Box<N> box, std::uint32_t threshold, Wide<T> scale, const T* x,
                               T* out) {
  for (int64_t i = first_item(); i < box.runs.items; i += item_step()) {
    const auto at = box.runs.place(i);
    const auto packed = load(x + at.dense, at.piece);
    const auto words = draw_words<N>(box.key, box.index_of(at));
    auto values = unpack(packed);
    unrolled<N>([&](int j) { values[j] = words[j] >= threshold ? values[j] * scale : 0; });
    store(out + at.dense, at.piece, values);
  }
}

void uniform_on_cuda(const Draw& draw, Out out) {
  internal::visit_float(out.dtype(), [&]<class T>() {
    const auto box = box_of<kDrawn<T>>(draw, out.shape());
    launch("random_uniform", uniform_kernel<T>, grid_for(box.runs.items), box, elements<T>(out));
  });
}

void normal_on_cuda(const Draw& draw, double mean, double deviation, Out out) {
  internal::visit_float(out.dtype(), [&]<class T>() {
    const auto box = box_of<kDrawn<T>>(draw, out.shape());
    launch("random_normal", normal_kernel<T>, grid_for(box.runs.items), box, static_cast<Wide<T>>(mean),
           static_cast<Wide<T>>(deviation), elements<T>(out));
  });
}

void integers_on_cuda(const Draw& draw, int64_t low, int64_t high, Out out) {
  const auto box = box_of<1>(draw, out.shape());
  const auto first = static_cast<std::uint64_t>(low);
  launch("random_integers", integers_kernel, grid_for(box.runs.items), box, first,
         static_cast<std::uint64_t>(high) - first, elements<int64_t>(out));
}

void dropout_on_cuda(const Draw& draw, double p, In x, Out out) {
  internal::visit_float(out.dtype(), [&]<class T>() {
    const auto box = box_of<kDrawn<T>>(draw, out.shape());
    launch("dropout", dropout_kernel<T>, grid_for(box.runs.items), box, kernels::dropout_threshold(p),
           static_cast<Wide<T>>(1 / (1 - p)), elements<T>(x), elements<T>(out));
  });
}

[[maybe_unused]] const bool kAdded = kernels::random_uniform.implement(Device::kCuda, uniform_on_cuda) &&
                                     kernels::random_normal.implement(Device::kCuda, normal_on_cuda) &&
                                     kernels::random_integers.implement(Device::kCuda, integers_on_cuda) &&
                                     kernels::dropout.implement(Device::kCuda, dropout_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
