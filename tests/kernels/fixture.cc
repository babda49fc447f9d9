#include "kernels/fixture.h"

#include <hwy/targets.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "meshgrad/runtime/internal/visit_dtype.h"

namespace meshgrad::kernels::test {
namespace {

constexpr std::int64_t kGuard = 17;
constexpr unsigned char kPattern = 0x7b;

double epsilon(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-8;
  if (dtype == DType::kFloat16) return 0x1p-11;
  return dtype == DType::kFloat32 ? 0x1p-24 : 0x1p-53;
}

testing::AssertionResult within(const DenseTensor& tensor, const Values& expected, double relative, double absolute,
                                const Values& magnitudes = {}) {
  const Values actual = values(tensor);
  if (actual.size() != expected.size()) return testing::AssertionFailure() << tensor << " has the wrong size";
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double e = expected[i];
    if (a == e || (std::isnan(a) && std::isnan(e))) continue;
    const double size = std::fabs(e) + (magnitudes.empty() ? 0 : magnitudes[i]);
    if (std::isfinite(e) && std::fabs(a - e) <= relative * size + absolute) continue;
    return testing::AssertionFailure() << "element " << i << " of " << tensor << " is " << a << ", not " << e;
  }
  return testing::AssertionSuccess();
}

}  // namespace

DType wide(DType dtype) { return internal::accumulation_dtype(dtype); }

Values values(const DenseTensor& tensor) {
  return internal::visit_dtype(tensor.dtype(),
                               [&]<class T>() { return Values(tensor.data<T>(), tensor.data<T>() + tensor.numel()); });
}

Shape index_of(std::int64_t position, const Shape& shape) {
  Shape index = shape;
  for (int dim = shape.ndim() - 1; dim >= 0; position /= shape[dim--]) index[dim] = position % shape[dim];
  return index;
}

std::int64_t position_of(const Shape& index, const Shape& shape) {
  const std::int64_t* coordinate = index.end() - shape.ndim();
  std::int64_t position = 0;
  for (const std::int64_t size : shape) {
    position = position * size + (size == 1 ? 0 : *coordinate);
    ++coordinate;
  }
  return position;
}

testing::AssertionResult equals(const DenseTensor& tensor, const Values& expected) {
  return within(tensor, expected, 0, 0);
}

testing::AssertionResult near(const DenseTensor& tensor, const Values& expected, double roundings, double floor) {
  if (!is_floating_point(tensor.dtype())) return equals(tensor, expected);
  const double slack = roundings * epsilon(wide(tensor.dtype()));
  const double subnormal = tensor.dtype() == DType::kFloat16 ? 0x1p-25 : 0;
  return within(tensor, expected, epsilon(tensor.dtype()) + slack, slack * floor + subnormal);
}

testing::AssertionResult near_with_rounded_terms(const DenseTensor& tensor, const Values& expected, double roundings,
                                                 const Values& magnitudes) {
  const double slack = roundings * epsilon(wide(tensor.dtype()));
  return within(tensor, expected, epsilon(tensor.dtype()) + slack, slack, magnitudes);
}

void Kernels::SetUp() {
  previous_threads_ = omp_get_max_threads();
  omp_set_num_threads(GetParam().threads);
  if (GetParam().instruction_set == 0) return;
  // Lower bits are better targets.
  std::int64_t targets = hwy::SupportedTargets() & (HWY_AVX3 | HWY_AVX2 | HWY_SSE2);
  for (int i = 0; i < GetParam().instruction_set; ++i) targets &= targets - 1;
  if (targets == 0) GTEST_SKIP() << "this CPU has no further instruction set";
  hwy::SetSupportedTargetsForTest(targets);
}

void Kernels::TearDown() {
  hwy::SetSupportedTargetsForTest(0);
  omp_set_num_threads(previous_threads_);
  for (const DenseTensor& memory : guarded_) {
    const auto* first = static_cast<const unsigned char*>(memory.raw_data());
    const std::int64_t guard = kGuard * element_size(memory.dtype());
    EXPECT_EQ(std::count(first, first + guard, kPattern), guard) << "before " << memory;
    EXPECT_EQ(std::count(first + memory.nbytes() - guard, first + memory.nbytes(), kPattern), guard)
        << "after " << memory;
  }
}

DenseTensor Kernels::blank(const Shape& shape, DType dtype) {
  const DenseTensor& memory = guarded_.emplace_back(DenseTensor::empty({shape.numel() + 2 * kGuard}, dtype));
  std::memset(memory.raw_data(), kPattern, memory.nbytes());
  return memory.view(shape, kGuard);
}

DenseTensor Kernels::tensor(const Shape& shape, DType dtype, const Values& elements) {
  EXPECT_EQ(std::ssize(elements), shape.numel());
  DenseTensor result = blank(shape, dtype);
  internal::visit_dtype(dtype, [&]<class T>() {
    T* to = result.data<T>();
    for (const double element : elements) *to++ = static_cast<T>(element);
  });
  return result;
}

DenseTensor Kernels::random(const Shape& shape, DType dtype, double low, double high) {
  Values elements(shape.numel());
  const bool whole = !is_floating_point(dtype);
  for (double& element : elements) {
    element = low + (high - low) * 0x1p-32 * static_cast<double>(generator_());
    if (whole) element = dtype <= DType::kUInt8 ? std::fabs(std::floor(element)) : std::floor(element);
  }
  return tensor(shape, dtype, elements);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Kernels, testing::Values(Machine{0, 2}, Machine{1, 1}, Machine{2, 1}),
                         [](const testing::TestParamInfo<Machine>& machine) {
                           return "Set" + std::to_string(machine.param.instruction_set) + "Threads" +
                                  std::to_string(machine.param.threads);
                         });

}  // namespace meshgrad::kernels::test
