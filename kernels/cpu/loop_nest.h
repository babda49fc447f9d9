#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "meshgrad/runtime/shape.h"

namespace meshgrad::kernels::cpu {

// Nested loops that step through N arrays, with as few levels as their strides allow. Level 0 is the innermost, and
// always exists.
template <int N>
class LoopNest {
 public:
  using Offsets = std::array<std::int64_t, N>;
  struct Level {
    std::int64_t size;
    Offsets strides;
  };

  LoopNest() { levels_[0] = {1, {}}; }

  // Adds a loop around the others.
  void wrap(std::int64_t size, const Offsets& strides) {
    if (size == 1) return;
    Level& last = levels_[depth_ - 1];
    bool continues = true;
    for (int i = 0; i < N; ++i) continues = continues && strides[i] == last.strides[i] * last.size;
    if (count_ == 1) {
      last = {size, strides};
    } else if (continues) {
      last.size *= size;
    } else {
      levels_[depth_++] = {size, strides};
    }
    count_ *= size;
  }

  int depth() const { return depth_; }
  std::int64_t count() const { return count_; }
  const Level& operator[](int level) const { return levels_[level]; }

  Offsets offsets_of(std::int64_t iteration) const {
    std::int64_t index[Shape::kMaxDims];
    return locate(iteration, index);
  }

  // Calls `body(offsets, iteration, length)` for each stretch of the innermost loop among iterations [first, last).
  template <class Body>
  void for_each_run(std::int64_t first, std::int64_t last, const Body& body) const {
    std::int64_t index[Shape::kMaxDims] = {};
    Offsets offsets = first == 0 ? Offsets{} : locate(first, index);
    while (first < last) {
      const std::int64_t length = std::min(levels_[0].size - index[0], last - first);
      body(offsets, first, length);
      first += length;
      move(offsets, 0, -index[0]);
      index[0] = 0;
      for (int level = 1; level < depth_; ++level) {
        move(offsets, level, 1);
        if (++index[level] < levels_[level].size) break;
        move(offsets, level, -index[level]);
        index[level] = 0;
      }
    }
  }

 private:
  void move(Offsets& offsets, int level, std::int64_t steps) const {
    for (int i = 0; i < N; ++i) offsets[i] += steps * levels_[level].strides[i];
  }

  Offsets locate(std::int64_t iteration, std::int64_t* index) const {
    Offsets offsets{};
    for (int level = 0; level < depth_; ++level) {
      index[level] = iteration % levels_[level].size;
      iteration /= levels_[level].size;
      move(offsets, level, index[level]);
    }
    return offsets;
  }

  Level levels_[Shape::kMaxDims];
  int depth_ = 1;
  std::int64_t count_ = 1;
};

// A tensor seen as [outer, size, inner] around one dim.
struct AroundDim {
  AroundDim(const Shape& shape, int dim)
      : outer(shape.numel(0, dim)), size(shape[dim]), inner(shape.numel(dim + 1, shape.ndim())) {}

  // The offset of the first element of one of the outer * inner lines along the dim.
  std::int64_t line_start(std::int64_t line) const { return line / inner * size * inner + line % inner; }

  std::int64_t outer;
  std::int64_t size;
  std::int64_t inner;
};

}  // namespace meshgrad::kernels::cpu
