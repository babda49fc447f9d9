#include <cmath>
#include <vector>

#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/internal/attention.h"

namespace meshgrad::kernels::cpu {
namespace {

template <class T>
void turn_head(const T* __restrict x, const T* cosines, const T* sines, std::int64_t half, T* __restrict out) {
  for (std::int64_t i = 0; i < half; ++i) {
    out[i] = x[i] * cosines[i] - x[i + half] * sines[i];
    out[i + half] = x[i + half] * cosines[i] + x[i] * sines[i];
  }
}

template <class T>
void rope_as(In x, double base, std::int64_t first_position, bool inverse, Out out) {
  const Heads heads{x};
  const std::int64_t half = heads.size() / 2;
  const std::int64_t width = heads.position_stride();
  std::vector<double> frequencies(half);
  for (std::int64_t i = 0; i < half; ++i) frequencies[i] = std::pow(base, -2.0 * i / heads.size());
  // A thread takes whole positions, so that each angle serves every sequence and head.
  parallel_for(heads.positions(), heads.batch() * width + 100 * half, [&](std::int64_t first, std::int64_t last) {
    Staged<T> from(x);
    Staged<T> to(out);
    std::vector<T> cosines(half);
    std::vector<T> sines(half);
    for (std::int64_t position = first; position < last; ++position) {
      for (std::int64_t i = 0; i < half; ++i) {
        const double angle = static_cast<double>(first_position + position) * frequencies[i];
        cosines[i] = static_cast<T>(std::cos(angle));
        sines[i] = static_cast<T>(std::sin(angle)) * (inverse ? -1 : 1);
      }
      for (std::int64_t at = position * width; at < x.numel(); at += heads.batch_stride()) {
        const T* source = from.read(at, width);
        T* target = to.write(at, width);
        for (std::int64_t i = 0; i < width; i += heads.size()) {
          turn_head(source + i, cosines.data(), sines.data(), half, target + i);
        }
        to.commit();
      }
    }
  });
}

void rope_on_cpu(In x, double base, std::int64_t first_position, bool inverse, Out out) {
  visit_wide(x.dtype(), [&]<class T>() { rope_as<T>(x, base, first_position, inverse, out); });
}

const bool kAdded = rope.implement(Device::kCpu, rope_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
