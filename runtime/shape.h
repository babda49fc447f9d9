#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <vector>

namespace meshgrad {

// A list of up to kMaxDims 64-bit numbers, one per dim: a tensor's sizes, and also offsets and lists of dims.
class Shape {
 public:
  static constexpr int kMaxDims = 8;
  using value_type = std::int64_t;
  using const_iterator = const std::int64_t*;

  constexpr Shape() = default;
  Shape(std::initializer_list<std::int64_t> sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }
  Shape(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) push_back(size);
  }
  // `ndim` copies of `value`.
  static Shape filled(int ndim, std::int64_t value);

  constexpr int ndim() const { return static_cast<int>(ndim_); }
  constexpr bool empty() const { return ndim_ == 0; }
  constexpr std::int64_t operator[](int dim) const { return sizes_[dim]; }
  constexpr std::int64_t& operator[](int dim) { return sizes_[dim]; }
  constexpr std::int64_t back() const { return sizes_[ndim_ - 1]; }
  constexpr const std::int64_t* begin() const { return sizes_; }
  constexpr const std::int64_t* end() const { return sizes_ + ndim_; }

  // The product of all sizes, or of those of dims [first, last).
  constexpr std::int64_t numel() const { return numel(0, ndim()); }
  constexpr std::int64_t numel(int first, int last) const {
    std::int64_t product = 1;
    for (int dim = first; dim < last; ++dim) product *= sizes_[dim];
    return product;
  }

  void push_back(std::int64_t size) {
    if (ndim_ == kMaxDims) too_many_dims();
    sizes_[ndim_++] = size;
  }
  // Dims [first, last).
  Shape slice(int first, int last) const;
  // These dims, then those of `tail`.
  Shape append(const Shape& tail) const;
  // A copy in which `dim` has `size`.
  Shape with(int dim, std::int64_t size) const;

  constexpr bool operator==(const Shape&) const = default;

 private:
  [[noreturn]] static void too_many_dims();

  // Unused sizes stay zero and there is no padding, so that equal shapes have equal bytes in an op's key.
  std::int64_t sizes_[kMaxDims] = {};
  std::int64_t ndim_ = 0;
};

// Prints "[2,3]".
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace meshgrad
