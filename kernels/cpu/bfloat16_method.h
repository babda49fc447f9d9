#pragma once

#include <cstdint>

namespace meshgrad::kernels::cpu {

// How bfloat16 is multiplied. All three add in float32.
enum class BFloat16Method : std::uint8_t {
  kWiden,   // as float32, to which it is widened while it is packed
  kPairs,   // two elements to a lane
  kOneDnn,  // by oneDNN, if the product is large enough
};

// oneDNN where the CPU has AMX, pairs where it has an instruction for them that beats float32, and otherwise widening.
// MESHGRAD_CPU_BFLOAT16 overrides that.
BFloat16Method bfloat16_method();

}  // namespace meshgrad::kernels::cpu
