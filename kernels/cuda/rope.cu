// The float64 angles are few, so one kernel tabulates their cosines and sines, and a second streams over the tensor.
#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad::cuda {
namespace {

// Writes table[positions, 2, half].
template <class W>
__global__ void angles_kernel(double base, int64_t first_position, bool inverse, int64_t positions, int64_t half,
                              W* table) {
  for (int64_t item = first_item(); item < positions * half; item += item_step()) {
    const int64_t position = item / half;
    const int64_t i = item % half;
    const double frequency = std::pow(base, -static_cast<double>(i) / static_cast<double>(half));
    const double angle = static_cast<double>(first_position + position) * (inverse ? -frequency : frequency);
    table[2 * position * half + i] = static_cast<W>(std::cos(angle));
    table[(2 * position + 1) * half + i] = static_cast<W>(std::sin(angle));
  }
}

// A thread turns one piece of a head's first half together with the same piece of its second. The runs are the first
// halves, with offsets into x and into the table.
template <class T, int N = kPack<T>>
__global__ void turn_kernel(const __grid_constant__ Runs<2, N> runs, int64_t half, const Wide<T>* table, const T* x,
                            T* out) {
  for (int64_t i = first_item(); i < runs.items; i += item_step()) {
    const auto at = runs.place(i);
    const auto packed_low = load(x + at.offsets[0], at.piece);
    const auto packed_high = load(x + at.offsets[0] + half, at.piece);
    const auto cosines = unpack(load(table + at.offsets[1], at.piece));
    const auto sines = unpack(load(table + at.offsets[1] + half, at.piece));
    auto low = unpack(packed_low);
    auto high = unpack(packed_high);
    unrolled<N>([&](int j) {
      const Wide<T> turned = low[j] * cosines[j] - high[j] * sines[j];
      high[j] = high[j] * cosines[j] + low[j] * sines[j];
      low[j] = turned;
    });
    store(out + at.offsets[0], at.piece, low);
    store(out + at.offsets[0] + half, at.piece, high);
  }
}

void rope_on_cuda(kernels::In x, double base, int64_t first_position, bool inverse, kernels::Out out) {
  if (x.numel() == 0) return;
  const Shape& shape = x.shape();
  const int64_t half = shape[3] / 2;
  Dims<2> dims;
  for (int d = 0; d < 3; ++d) dims.push({shape[d], {shape.numel(d + 1, 4), d == 1 ? shape[3] : 0}});
  dims.push({half, {1, 1}});
  internal::visit_float(x.dtype(), [&]<class T>() {
    const DenseTensor table = scratch<Wide<T>>(shape[1] * shape[3]);
    launch("rope", angles_kernel<Wide<T>>, grid_for(shape[1] * half), base, first_position, inverse, shape[1], half,
           elements<Wide<T>>(table));
    const Runs<2, kPack<T>> runs(dims);
    launch("rope", turn_kernel<T>, grid_for(runs.items), runs, half, elements<Wide<T>>(table), elements<T>(x),
           elements<T>(out));
  });
}

[[maybe_unused]] const bool kAdded = kernels::rope.implement(Device::kCuda, rope_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
