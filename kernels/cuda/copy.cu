#include "meshgrad/kernels/cuda/walk.cuh"
#include "meshgrad/kernels/internal/copy.h"
#include "meshgrad/kernels/internal/elementwise_math.h"

namespace meshgrad::cuda {
namespace {

using kernels::In;
using kernels::Out;

// A strided copy in bytes, with the source first in each pair of strides.
struct Move {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t unit = 0;  // bytes that a thread moves at once
  Walk<2> walk;
};

// As many as fit among a kernel's arguments, which spares an upload.
struct Moves {
  static constexpr unsigned kCapacity = 10;
  Move items[kCapacity];
};

template <class Unit>
__device__ __forceinline__ void move_units(const Move& move) {
  for (int64_t i = first_item(); i < move.walk.count; i += item_step()) {
    const auto offsets = move.walk.offsets(i);
    *reinterpret_cast<Unit*>(move.to + offsets[1]) = *reinterpret_cast<const Unit*>(move.from + offsets[0]);
  }
}

// Each layer of the grid runs one copy, a thread to a unit.
__global__ void copy_kernel(const __grid_constant__ Moves moves) {
  const Move& move = moves.items[blockIdx.y];
  if (move.unit == 16) return move_units<Packed<std::uint32_t, 4>>(move);
  if (move.unit == 8) return move_units<Packed<std::uint32_t, 2>>(move);
  if (move.unit == 4) return move_units<std::uint32_t>(move);
  if (move.unit == 2) return move_units<std::uint16_t>(move);
  move_units<std::uint8_t>(move);
}

constexpr int kTile = 64;
constexpr int kTileRows = kBlock / kTile;

// A copy whose source is contiguous along one dim and whose destination along another.
struct Transpose {
  Dim<2> read;
  Dim<2> written;
  Divisor read_tiles;
  Divisor written_tiles;
  Walk<2> rest;
};

// A block turns one tile at a time through shared memory, so that both its reads and its writes are coalesced.
template <class T>
__global__ void transpose_kernel(const __grid_constant__ Transpose plan, const T* from, T* to, int64_t tiles) {
  __shared__ T tile[kTile][kTile + 1];
  for (int64_t t = blockIdx.x; t < tiles; t += gridDim.x) {
    const Divisor::Result along_read = plan.read_tiles.divide(t);
    const Divisor::Result along_written = plan.written_tiles.divide(along_read.quotient);
    const auto offsets = plan.rest.offsets(along_written.quotient);
    const int64_t r = along_read.remainder * kTile;
    const int64_t w = along_written.remainder * kTile;
    const int64_t reads = plan.read.size - r;
    const int64_t writes = plan.written.size - w;
    const T* source = from + offsets[0] + r + w * plan.written.strides[0];
    T* target = to + offsets[1] + w + r * plan.read.strides[1];
    const unsigned x = threadIdx.x;
    unrolled<kTile / kTileRows>([&](int k) {
      const unsigned y = k * kTileRows + threadIdx.y;
      if (x < reads && y < writes) tile[y][x] = source[y * plan.written.strides[0] + x];
    });
    __syncthreads();
    unrolled<kTile / kTileRows>([&](int k) {
      const unsigned y = k * kTileRows + threadIdx.y;
      if (x < writes && y < reads) target[y * plan.read.strides[1] + x] = tile[x][y];
    });
    __syncthreads();
  }
}

// In the order of the destination's memory, so that neighbouring threads write neighbouring bytes.
Dims<2> dims_of(const kernels::StridedCopy& copy) {
  Dim<2> sorted[Shape::kMaxDims];
  for (int d = 0; d < copy.shape.ndim(); ++d) {
    int at = d;
    for (; at > 0 && sorted[at - 1].strides[1] < copy.to.strides[d]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = {copy.shape[d], {copy.from.strides[d], copy.to.strides[d]}};
  }
  Dims<2> dims;
  for (const Dim<2>& dim : sorted) dims.push(dim);
  return dims;
}

// False if the copy is no transpose, or too thin to fill a fair part of a tile.
bool launch_transpose(const kernels::StridedCopy& copy, const Dims<2>& dims) {
  constexpr int64_t kThinnest = 12;
  if (dims.count < 2) return false;
  const Dim<2>* written = &dims.items[dims.count - 1];
  const Dim<2>* read = std::find_if(dims.items, written, [](const Dim<2>& dim) { return dim.strides[0] == 1; });
  if (read == written || written->strides[1] != 1 || written->strides[0] <= 1) return false;
  if (std::min(read->size, written->size) < kThinnest) return false;
  Dims<2> rest;
  for (const Dim<2>* dim = dims.items; dim != written; ++dim) {
    if (dim != read) rest.push(*dim);
  }
  const Transpose plan{*read, *written, Divisor(ceil_div(read->size, kTile)), Divisor(ceil_div(written->size, kTile)),
                       Walk<2>(rest)};
  const int64_t tiles = plan.rest.count * plan.read_tiles.value() * plan.written_tiles.value();
  visit_size(element_size(copy.to.tensor.dtype()), [&]<class T>() {
    launch("copy_strided", transpose_kernel<T>, {tiles, dim3(kTile, kTileRows)}, plan,
           elements<T>(copy.from.tensor) + copy.from.first, elements<T>(copy.to.tensor) + copy.to.first, tiles);
  });
  return true;
}

// Takes the widest unit that divides both addresses, the contiguous run and every other stride.
Move plan_move(const kernels::StridedCopy& copy, Dims<2> dims) {
  const int64_t size = element_size(copy.to.tensor.dtype());
  Move move{elements<std::byte>(copy.from.tensor) + copy.from.first * size,
            elements<std::byte>(copy.to.tensor) + copy.to.first * size};
  int64_t run = size;
  if (dims.count > 0 && dims.items[dims.count - 1].strides[0] == 1 && dims.items[dims.count - 1].strides[1] == 1) {
    run *= dims.items[--dims.count].size;
  }
  std::uint64_t bits =
      16 | run | reinterpret_cast<std::uintptr_t>(move.from) | reinterpret_cast<std::uintptr_t>(move.to);
  for (int d = 0; d < dims.count; ++d) {
    for (int64_t& stride : dims.items[d].strides) bits |= stride *= size;
  }
  move.unit = int64_t{1} << std::countr_zero(bits);
  dims.push({run / move.unit, {move.unit, move.unit}});
  move.walk = Walk<2>(dims);
  return move;
}

void copy_strided_on_cuda(std::span<const kernels::StridedCopy> copies) {
  Moves moves;
  Grid grid{0, kBlock, 0};
  for (const kernels::StridedCopy& copy : copies) {
    if (copy.shape.numel() == 0) continue;
    const Dims<2> dims = dims_of(copy);
    if (launch_transpose(copy, dims)) continue;
    const Move& move = moves.items[grid.layers++] = plan_move(copy, dims);
    grid.blocks = std::max(grid.blocks, grid_for(move.walk.count).blocks);
    if (grid.layers == Moves::kCapacity)
      launch("copy_strided", copy_kernel, std::exchange(grid, {0, kBlock, 0}), moves);
  }
  launch("copy_strided", copy_kernel, grid, moves);
}

template <class T>
__global__ void fill_kernel(T value, T* out, int64_t count) {
  constexpr int N = kPack<T>;
  Pack<T, N> values;
  unrolled<N>([&](int j) { values[j] = value; });
  for (int64_t i = first_item() * N; i < count; i += item_step() * N) store(out, piece_at<N>(i, count), values);
}

void fill_on_cuda(Scalar value, Out out) {
  std::uint64_t bits = 0;
  internal::visit_dtype(out.dtype(), [&]<class T>() {
    const T element = value.to<T>();
    std::memcpy(&bits, &element, sizeof(T));
  });
  visit_size(element_size(out.dtype()), [&]<class T>() {
    launch("fill", fill_kernel<T>, grid_for(ceil_div(out.numel(), kPack<T>)), static_cast<T>(bits), elements<T>(out),
           out.numel());
  });
}

__device__ int64_t to_integer(int64_t x) { return x; }
__device__ int64_t to_integer(double x) {
  if (kernels::is_nan(x)) return 0;
  if (x >= 0x1p63) return INT64_MAX;
  return x > -0x1p63 ? static_cast<int64_t>(x) : INT64_MIN;
}

template <class T, class V>
__device__ void write_one(void* out, int64_t i, V value) {
  static_cast<T*>(out)[i] = narrow<T>(static_cast<Wide<T>>(value));
}

// V is int64 or double, one of which holds any element exactly.
template <class V>
__device__ void write_as(DType dtype, void* out, int64_t i, V value) {
  switch (dtype) {
    case DType::kBool:
      return write_one<bool>(out, i, value != 0);
    case DType::kUInt8:
      return write_one<std::uint8_t>(out, i, to_integer(value));
    case DType::kInt32:
      return write_one<std::int32_t>(out, i, to_integer(value));
    case DType::kInt64:
      return write_one<int64_t>(out, i, to_integer(value));
    case DType::kFloat16:
      return write_one<Float16>(out, i, value);
    case DType::kBFloat16:
      return write_one<BFloat16>(out, i, value);
    case DType::kFloat32:
      return write_one<float>(out, i, value);
    default:
      return write_one<double>(out, i, value);
  }
}

template <class V>
__global__ void iota_kernel(V start, V step, int64_t first, DType dtype, void* out, int64_t count) {
  for (int64_t i = first_item(); i < count; i += item_step()) {
    if constexpr (std::is_same_v<V, double>) {
      write_as(dtype, out, i, start + __dmul_rn(static_cast<double>(first + i), step));
    } else {
      write_as(dtype, out, i, static_cast<int64_t>(start + static_cast<std::uint64_t>(first + i) * step));
    }
  }
}

void iota_on_cuda(Scalar start, Scalar step, int64_t first, Out out) {
  const auto run = [&]<class V>(V from, V by) {
    launch("iota", iota_kernel<V>, grid_for(out.numel()), from, by, first, out.dtype(), elements(out), out.numel());
  };
  if (is_floating_point(out.dtype())) return run(start.to<double>(), step.to<double>());
  run(start.to<int64_t>(), step.to<int64_t>());
}

// The casts of mixed-precision training, a pack at a time.
template <class From, class To>
__global__ void cast_floats_kernel(const From* x, To* out, int64_t count) {
  constexpr int N = kPack<float>;
  for (int64_t i = first_item() * N; i < count; i += item_step() * N) {
    const Piece<N> piece = piece_at<N>(i, count);
    store(out, piece, unpack(load(x, piece)));
  }
}

// The others, an element at a time.
template <class From>
__global__ void cast_kernel(const From* x, DType dtype, void* out, int64_t count) {
  using V = std::conditional_t<std::is_integral_v<From>, int64_t, double>;
  for (int64_t i = first_item(); i < count; i += item_step()) write_as(dtype, out, i, static_cast<V>(widen(x[i])));
}

template <class From, class To>
bool cast_floats(In x, Out out) {
  if (x.dtype() != dtype_of<From>() || out.dtype() != dtype_of<To>()) return false;
  launch("cast", cast_floats_kernel<From, To>, grid_for(ceil_div(x.numel(), kPack<float>)), elements<From>(x),
         elements<To>(out), x.numel());
  return true;
}

void cast_on_cuda(In x, Out out) {
  if (x.dtype() == out.dtype()) return out.copy_from(x);
  if (cast_floats<float, BFloat16>(x, out) || cast_floats<BFloat16, float>(x, out) ||
      cast_floats<float, Float16>(x, out) || cast_floats<Float16, float>(x, out)) {
    return;
  }
  internal::visit_dtype(x.dtype(), [&]<class T>() {
    launch("cast", cast_kernel<T>, grid_for(x.numel()), elements<T>(x), out.dtype(), elements(out), x.numel());
  });
}

[[maybe_unused]] const bool kAdded = kernels::copy_strided.implement(Device::kCuda, copy_strided_on_cuda) &&
                                     kernels::fill.implement(Device::kCuda, fill_on_cuda) &&
                                     kernels::iota.implement(Device::kCuda, iota_on_cuda) &&
                                     kernels::cast.implement(Device::kCuda, cast_on_cuda);

}  // namespace
}  // namespace meshgrad::cuda
