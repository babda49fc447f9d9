#include "meshgrad/kernels/internal/random.h"

#include <algorithm>

#include "meshgrad/kernels/cpu/loop_nest.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/random_runs.h"
#include "meshgrad/kernels/cpu/staging.h"

namespace meshgrad::kernels::cpu {
namespace {

// Calls `body(global, local, count, to)` for runs of `out` that are consecutive in the whole tensor too.
template <class T, class Body>
void for_each_drawn_run(const Draw& draw, Out out, const Body& body) {
  LoopNest<1> loops;
  std::uint64_t origin = 0;
  std::int64_t stride = 1;
  for (int dim = out.ndim() - 1; dim >= 0; stride *= draw.shape[dim--]) {
    loops.wrap(out.shape()[dim], {stride});
    origin += draw.offset[dim] * stride;
  }
  const std::int64_t step = loops[0].strides[0];
  const std::int64_t longest = step == 1 ? kRandomRun : 1;
  parallel_for(out.numel(), 8, [&](std::int64_t first, std::int64_t last) {
    Staged<T> to(out);
    loops.for_each_run(first, last, [&](const auto& offsets, std::int64_t local, std::int64_t length) {
      for (std::int64_t i = 0; i < length; i += longest) {
        const std::int64_t count = std::min(longest, length - i);
        body(origin + offsets[0] + i * step, local + i, count, to.write(local + i, count));
        to.commit();
      }
    });
  });
}

void random_uniform_on_cpu(const Draw& draw, Out out) {
  const int bits = out.dtype() == DType::kBFloat16 ? 8 : (out.dtype() == DType::kFloat16 ? 11 : 24);
  visit_wide(out.dtype(), [&]<class T>() {
    for_each_drawn_run<T>(draw, out, [&](std::uint64_t global, std::int64_t, std::int64_t count, T* to) {
      float units[kRandomRun];
      uniform_run(draw.key, global, count, bits, units);
      std::copy_n(units, count, to);
    });
  });
}

void random_normal_on_cpu(const Draw& draw, double mean, double deviation, Out out) {
  visit_wide(out.dtype(), [&]<class T>() {
    for_each_drawn_run<T>(draw, out, [&](std::uint64_t global, std::int64_t, std::int64_t count, T* to) {
      float normals[kRandomRun];
      normal_run(draw.key, global, count, normals);
      for (std::int64_t i = 0; i < count; ++i) to[i] = normals[i] * static_cast<T>(deviation) + static_cast<T>(mean);
    });
  });
}

void random_integers_on_cpu(const Draw& draw, std::int64_t low, std::int64_t high, Out out) {
  const std::uint64_t range = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  for_each_drawn_run<std::int64_t>(
      draw, out, [&](std::uint64_t global, std::int64_t, std::int64_t count, std::int64_t* to) {
        for (std::int64_t i = 0; i < count; ++i) {
          const RandomBlock block = philox(draw.key, global + i);
          to[i] = static_cast<std::int64_t>(low + (std::uint64_t{block.words[1]} << 32 | block.words[0]) % range);
        }
      });
}

void dropout_on_cpu(const Draw& draw, double p, In x, Out out) {
  visit_wide(out.dtype(), [&]<class T>() {
    for_each_drawn_run<T>(draw, out, [&](std::uint64_t global, std::int64_t local, std::int64_t count, T* to) {
      if constexpr (std::is_same_v<T, float>) {
        if (is_narrow(x.dtype())) widen(x.dtype(), address_of(x, local), to, count);
      }
      dropout_run<T>(draw.key, global, count, p, is_narrow(x.dtype()) ? to : x.data<T>() + local, to);
    });
  });
}

const bool kAdded = random_uniform.implement(Device::kCpu, random_uniform_on_cpu) &&
                    random_normal.implement(Device::kCpu, random_normal_on_cpu) &&
                    random_integers.implement(Device::kCpu, random_integers_on_cpu) &&
                    dropout.implement(Device::kCpu, dropout_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
