#include "meshgrad/kernels/internal/copy.h"

#include <algorithm>
#include <cstring>

#include "meshgrad/kernels/cpu/loop_nest.h"
#include "meshgrad/kernels/cpu/parallel.h"
#include "meshgrad/kernels/cpu/staging.h"
#include "meshgrad/kernels/cpu/transpose.h"
#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::kernels::cpu {
namespace {

using internal::visit_dtype;

constexpr int kFrom = 0;
constexpr int kTo = 1;

// The loops of a copy in the order of the destination's memory.
LoopNest<2> loops_of(const StridedCopy& copy) {
  int dims[Shape::kMaxDims];
  for (int dim = 0; dim < copy.shape.ndim(); ++dim) {
    int place = dim;
    for (; place > 0 && copy.to.strides[dims[place - 1]] >= copy.to.strides[dim]; --place)
      dims[place] = dims[place - 1];
    dims[place] = dim;
  }
  LoopNest<2> loops;
  for (const int dim : std::span(dims, copy.shape.ndim())) {
    loops.wrap(copy.shape[dim], {copy.from.strides[dim], copy.to.strides[dim]});
  }
  return loops;
}

template <class Word>
void copy_runs(const LoopNest<2>& loops, const std::byte* from, std::byte* to) {
  constexpr std::int64_t kBytes = sizeof(Word);
  parallel_for(loops.count(), 1, [&](std::int64_t first, std::int64_t last) {
    const std::int64_t from_step = loops[0].strides[kFrom] * kBytes;
    const std::int64_t to_step = loops[0].strides[kTo] * kBytes;
    loops.for_each_run(first, last, [=](const auto& offsets, std::int64_t, std::int64_t length) {
      const std::byte* source = from + offsets[kFrom] * kBytes;
      std::byte* target = to + offsets[kTo] * kBytes;
      if (to_step == kBytes && from_step == kBytes) {
        std::memcpy(target, source, length * kBytes);
      } else if (to_step == kBytes && from_step == 0) {
        Word word;
        std::memcpy(&word, source, kBytes);
        for (std::int64_t i = 0; i < length; ++i) std::memcpy(target + i * kBytes, &word, kBytes);
      } else {
        for (std::int64_t i = 0; i < length; ++i) std::memcpy(target + i * to_step, source + i * from_step, kBytes);
      }
    });
  });
}

// For a copy whose destination is contiguous along level 0 and whose source is contiguous along level `across`.
void copy_transposed(const LoopNest<2>& loops, int across, std::int64_t bytes, const std::byte* from, std::byte* to) {
  constexpr std::int64_t kBlock = 256;
  LoopNest<2> planes;
  for (int level = 1; level < loops.depth(); ++level) {
    if (level != across) planes.wrap(loops[level].size, loops[level].strides);
  }
  const std::int64_t rows = loops[0].size;
  const std::int64_t columns = loops[across].size;
  const std::int64_t from_stride = loops[0].strides[kFrom];
  const std::int64_t to_stride = loops[across].strides[kTo];
  const std::int64_t row_blocks = ceil_div(rows, kBlock);
  const std::int64_t blocks = row_blocks * ceil_div(columns, kBlock);
  parallel_for(planes.count() * blocks, rows * columns / blocks, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t task = first; task < last; ++task) {
      const auto plane = planes.offsets_of(task / blocks);
      const std::int64_t row = task % row_blocks * kBlock;
      const std::int64_t column = task % blocks / row_blocks * kBlock;
      transpose(bytes, std::min(kBlock, rows - row), std::min(kBlock, columns - column),
                from + (plane[kFrom] + row * from_stride + column) * bytes, from_stride,
                to + (plane[kTo] + column * to_stride + row) * bytes, to_stride);
    }
  });
}

void copy_one(const StridedCopy& copy) {
  if (copy.shape.numel() == 0) return;
  const LoopNest<2> loops = loops_of(copy);
  const std::int64_t bytes = element_size(copy.to.tensor.dtype());
  const std::byte* from = address_of(copy.from.tensor, copy.from.first);
  std::byte* to = address_of(copy.to.tensor, copy.to.first);
  if (loops[0].strides[kTo] == 1 && loops[0].strides[kFrom] > 1) {
    for (int level = 1; level < loops.depth(); ++level) {
      if (loops[level].strides[kFrom] == 1) return copy_transposed(loops, level, bytes, from, to);
    }
  }
  if (bytes == 1) return copy_runs<std::uint8_t>(loops, from, to);
  if (bytes == 2) return copy_runs<std::uint16_t>(loops, from, to);
  if (bytes == 4) return copy_runs<std::uint32_t>(loops, from, to);
  copy_runs<std::uint64_t>(loops, from, to);
}

void copy_strided_on_cpu(std::span<const StridedCopy> copies) {
  for (const StridedCopy& copy : copies) copy_one(copy);
}

void fill_on_cpu(Scalar value, Out out) {
  visit_dtype(out.dtype(), [&]<class T>() {
    const T element = value.to<T>();
    constexpr std::byte kZeros[sizeof(T)] = {};
    const bool zero =
        std::memcmp(std::bit_cast<std::array<std::byte, sizeof(T)>>(element).data(), kZeros, sizeof(T)) == 0;
    parallel_for(out.numel(), 1, [&](std::int64_t first, std::int64_t last) {
      if (zero) {
        std::memset(address_of(out, first), 0, (last - first) * sizeof(T));
      } else {
        std::fill_n(out.data<T>() + first, last - first, T(element));
      }
    });
  });
}

template <class To, class From>
To convert(From x) {
  if constexpr (sizeof(From) == 2) {
    return convert<To>(static_cast<float>(x));
  } else if constexpr (sizeof(To) == 2) {
    return To(static_cast<float>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    return __builtin_isnan(x) ? To(0) : Scalar(x).to<To>();
  } else {
    return static_cast<To>(x);
  }
}

void iota_on_cpu(Scalar start, Scalar step, std::int64_t first, Out out) {
  visit_dtype(out.dtype(), [&]<class T>() {
    T* to = out.data<T>();
    for (std::int64_t i = 0; i < out.numel(); ++i) {
      if constexpr (std::is_integral_v<T>) {
        to[i] = static_cast<T>(start.to<std::uint64_t>() + (first + i) * step.to<std::uint64_t>());
      } else {
        // Volatile, so that no compiler fuses the product with the sum.
        const volatile double distance = static_cast<double>(first + i) * step.to<double>();
        to[i] = convert<T>(start.to<double>() + distance);
      }
    }
  });
}

using CastRun = void (*)(const void* from, void* to, std::int64_t count);

template <class From, class To>
void cast_run(const void* from, void* to, std::int64_t count) {
  if constexpr (sizeof(From) == 2 && std::is_same_v<To, float>) {
    widen(dtype_of<From>(), from, static_cast<float*>(to), count);
  } else if constexpr (std::is_same_v<From, float> && sizeof(To) == 2) {
    narrow(static_cast<const float*>(from), dtype_of<To>(), to, count);
  } else if constexpr (std::is_same_v<From, To>) {
    std::memmove(to, from, count * sizeof(To));
  } else if constexpr (sizeof(From) == 2 || sizeof(To) == 2) {
    float wide[kStagedRun];
    for (std::int64_t i = 0; i < count; i += kStagedRun) {
      cast_run<From, float>(static_cast<const From*>(from) + i, wide, std::min(kStagedRun, count - i));
      cast_run<float, To>(wide, static_cast<To*>(to) + i, std::min(kStagedRun, count - i));
    }
  } else {
    for (std::int64_t i = 0; i < count; ++i) static_cast<To*>(to)[i] = convert<To>(static_cast<const From*>(from)[i]);
  }
}

void cast_on_cpu(In x, Out out) {
  const CastRun run = visit_dtype(x.dtype(), [&]<class From>() {
    return visit_dtype(out.dtype(), []<class To>() -> CastRun { return cast_run<From, To>; });
  });
  parallel_for(out.numel(), 1, [&](std::int64_t first, std::int64_t last) {
    run(address_of(x, first), address_of(out, first), last - first);
  });
}

const bool kAdded = copy_strided.implement(Device::kCpu, copy_strided_on_cpu) &&
                    fill.implement(Device::kCpu, fill_on_cpu) && iota.implement(Device::kCpu, iota_on_cpu) &&
                    cast.implement(Device::kCpu, cast_on_cpu);

}  // namespace
}  // namespace meshgrad::kernels::cpu
