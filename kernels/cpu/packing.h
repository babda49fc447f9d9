// Copies a part of a product's operand into the form that its tiles read. On the calling thread.
#pragma once

#include <cstdint>

#include "meshgrad/kernels/cpu/prefetcher.h"
#include "meshgrad/kernels/cpu/tile_product.h"
#include "meshgrad/runtime/dtype.h"

namespace meshgrad::kernels::cpu {

// A matrix of any float dtype, as it lies in its tensor.
struct Stored {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;  // in elements

  Stored part(std::int64_t row, std::int64_t column, std::int64_t part_rows, std::int64_t part_columns) const {
    return {address(row, column), dtype, part_rows, part_columns, stride};
  }
  void* address(std::int64_t row, std::int64_t column = 0) const {
    return static_cast<std::byte*>(data) + (row * stride + column) * element_size(dtype);
  }
  template <class Element>
  Rows<Element> as() const {
    return {static_cast<Element*>(data), stride};
  }
  Prefetcher prefetcher() const { return {data, element_size(dtype), rows, columns, stride}; }
};

// Which two bfloat16 share a word of 32 bits: those that are neighbours along the dim that the product sums over. An
// odd last one is paired with zero.
enum class Pairing : std::uint8_t {
  kNone,       // a word is one element, widened if it has 16 bits
  kInRows,     // [rows, columns] becomes [rows, columns / 2] words
  kInColumns,  // and here [rows / 2, columns]
};

// Writes the words of `from`, or their transpose. Words of pairs are typed as floats, though they are only moved. Pairs
// of float32 are rounded to bfloat16, and cannot be transposed. A transpose that widens 16-bit elements may write one
// row more, if that makes the count of rows even.
void pack(const Stored& from, Pairing pairing, bool transposes, Rows<float> to);
void pack(const Stored& from, Pairing pairing, bool transposes, Rows<double> to);

}  // namespace meshgrad::kernels::cpu
