#include "meshgrad/kernels/internal/grouped_matmul.h"

#include "meshgrad/kernels/cpu/bfloat16_method.h"
#include "meshgrad/kernels/cpu/onednn_matmul.h"
#include "meshgrad/kernels/internal/matmul.h"

namespace meshgrad::kernels {
namespace {

// With AVX-512 many products go to oneDNN, which generates code for each new shape, and a group has another size in
// every step. Cut into a multiple of this many rows and the rest, its products soon have shapes that were seen before.
constexpr std::int64_t kRowStep = 32;

// Float32 products that do not transpose b go to sgemm, whose code serves all shapes.
bool generates_code(In a, bool transpose_b) {
  if (a.device() != Device::kCpu) return false;
  if (a.dtype() == DType::kFloat32) return transpose_b && !cpu::onednn_lacks_avx512();
  return a.dtype() == DType::kBFloat16 && cpu::bfloat16_method() == cpu::BFloat16Method::kOneDnn;
}

// Calls `body(group, first_row, rows, is_first_of_group)` for runs of rows, at least once for each group.
template <class Body>
void for_each_run(GroupSizes sizes, bool cuts, const Body& body) {
  std::int64_t first = 0;
  for (std::int64_t group = 0; group < std::ssize(sizes); ++group) {
    const std::int64_t size = sizes[group];
    const std::int64_t rest = cuts && size > kRowStep ? size % kRowStep : 0;
    body(group, first, size - rest, true);
    if (rest > 0) body(group, first + size - rest, rest, false);
    first += size;
  }
}

DenseTensor rows_of(In matrix, std::int64_t first, std::int64_t count) {
  const std::int64_t width = matrix.shape()[1];
  return matrix.view({count, width}, first * width);
}

DenseTensor matrix_of(In stack, std::int64_t group) {
  const Shape shape = stack.shape().slice(1, 3);
  return stack.view(shape, group * shape.numel());
}

}  // namespace

void grouped_matmul(GroupSizes sizes, In a, In b, bool transpose_b, bool adds, Out out) {
  const bool cuts = generates_code(a, transpose_b);
  for_each_run(sizes, cuts, [&](std::int64_t group, std::int64_t first, std::int64_t rows, bool) {
    if (rows == 0) return;
    matmul({.m = rows, .k = a.shape()[1], .n = out.shape()[1], .transpose_b = transpose_b, .adds = adds},
           rows_of(a, first, rows), matrix_of(b, group), {}, rows_of(out, first, rows));
  });
}

void grouped_outer_products(GroupSizes sizes, In a, In b, Out out) {
  // A 16-bit result must be rounded only once.
  const bool cuts = generates_code(a, /*transpose_b=*/false) && !internal::is_narrow(out.dtype());
  for_each_run(sizes, cuts, [&](std::int64_t group, std::int64_t first, std::int64_t rows, bool is_first) {
    matmul({.m = a.shape()[1], .k = rows, .n = b.shape()[1], .transpose_a = true, .adds = !is_first},
           rows_of(a, first, rows), rows_of(b, first, rows), {}, matrix_of(out, group));
  });
}

}  // namespace meshgrad::kernels
