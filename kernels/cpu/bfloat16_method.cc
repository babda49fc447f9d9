#include "meshgrad/kernels/cpu/bfloat16_method.h"

#include <cstdlib>
#include <string_view>

#include "meshgrad/kernels/cpu/onednn_matmul.h"
#include "meshgrad/kernels/cpu/tile_product.h"
#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::kernels::cpu {
namespace {

BFloat16Method choose() {
  const char* setting = std::getenv("MESHGRAD_CPU_BFLOAT16");
  const std::string_view given = setting != nullptr ? setting : "";
  if (given.empty()) {
    if (onednn_has_amx()) return BFloat16Method::kOneDnn;
    return has_instruction_for_pairs() ? BFloat16Method::kPairs : BFloat16Method::kWiden;
  }
  if (given == "widen") return BFloat16Method::kWiden;
  if (given == "pairs") return BFloat16Method::kPairs;
  if (given != "onednn")
    internal::fail("MESHGRAD_CPU_BFLOAT16 must be widen, pairs or onednn, but it is \"", given, '"');
  if (!onednn_is_native(DType::kBFloat16))
    internal::fail("MESHGRAD_CPU_BFLOAT16=onednn needs a CPU with avx512_bf16; unset it, or set it to widen");
  return BFloat16Method::kOneDnn;
}

}  // namespace

BFloat16Method bfloat16_method() {
  static const BFloat16Method method = choose();
  return method;
}

}  // namespace meshgrad::kernels::cpu
