// Products of matrices that fit in cache, on the calling thread, with no packing and no set-up. For float and double.
#pragma once

#include <cstdint>
#include <span>

#include "meshgrad/kernels/cpu/prefetcher.h"

namespace meshgrad::kernels::cpu {

// Element (r, c) is at data[r * stride + c].
template <class T>
struct Rows {
  T* data = nullptr;
  std::int64_t stride = 0;

  T* row(std::int64_t r) const { return data + r * stride; }
  Rows from(std::int64_t r, std::int64_t c = 0) const { return {row(r) + c, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// c[m, n] = a[m, k] b[k, n] + start.
template <class T>
struct TileProduct {
  std::int64_t m = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  Rows<const T> a;
  bool transpose_a = false;  // a is stored as [k, m]
  Rows<const T> b;
  Rows<T> c;
  // Optional. It may be c itself, or one row with a stride of 0.
  Rows<const T> start;
};

// Takes a step of each of `upcoming` for every few hundred cycles of arithmetic.
template <class T>
void multiply(const TileProduct<T>& product, std::span<Prefetcher> upcoming = {});

// The same where each element of a and of b is really a pair of bfloat16, and k counts the pairs. Any CPU can do it,
// but it is only fast with the instruction.
void multiply_pairs(const TileProduct<float>& product, std::span<Prefetcher> upcoming = {});
bool has_instruction_for_pairs();

// The same as `multiply` where b is stored as [n, k] and a is not transposed. It takes a dot product for each element,
// which beats transposing b only if a has very few rows.
template <class T>
void multiply_by_dots(const TileProduct<T>& product);

}  // namespace meshgrad::kernels::cpu
