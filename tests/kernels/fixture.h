// Tensors as lists of doubles, and a fixture that runs each test on every instruction set and on several threads.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad::kernels::test {

using Values = std::vector<double>;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16};
inline constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16,
                                    DType::kInt64,   DType::kInt32,   DType::kUInt8,    DType::kBool};

DType wide(DType dtype);
Values values(const DenseTensor& tensor);
// The index in `shape` of a row-major position.
Shape index_of(std::int64_t position, const Shape& shape);
// The row-major position in `shape` of an index, aligned from the right, with dims of size 1 broadcast.
std::int64_t position_of(const Shape& index, const Shape& shape);

// Exact equality, where NaN equals NaN.
testing::AssertionResult equals(const DenseTensor& tensor, const Values& expected);
// Allows one rounding to the dtype, plus `roundings` of the wide type at the size of max(|expected|, floor).
testing::AssertionResult near(const DenseTensor& tensor, const Values& expected, double roundings = 16,
                              double floor = 1);
// The same for sums whose terms were each rounded to the dtype. `magnitudes` has the sums of their absolute values.
testing::AssertionResult near_with_rounded_terms(const DenseTensor& tensor, const Values& expected, double roundings,
                                                 const Values& magnitudes);

struct Machine {
  int instruction_set;  // counted from the best; a test is skipped if the CPU has too few
  int threads;
};

class Kernels : public testing::TestWithParam<Machine> {
 protected:
  void SetUp() override;
  // Fails if anything was written beside a tensor.
  void TearDown() override;

  // A view that is aligned only to its element, filled with a pattern that no result holds.
  DenseTensor blank(const Shape& shape, DType dtype);
  DenseTensor tensor(const Shape& shape, DType dtype, const Values& elements);
  // Uniform in [low, high). Integers are rounded down, and bools and bytes lose their sign.
  DenseTensor random(const Shape& shape, DType dtype, double low = -2, double high = 2);
  DenseTensor ids(const Shape& shape, std::int64_t total) { return random(shape, DType::kInt64, 0, total); }

 private:
  std::vector<DenseTensor> guarded_;
  std::mt19937 generator_{1};
  int previous_threads_ = 1;
};

}  // namespace meshgrad::kernels::test
