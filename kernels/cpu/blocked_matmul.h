#pragma once

#include "meshgrad/kernels/internal/matmul.h"

namespace meshgrad::kernels::cpu {

// The matmul kernel on packed blocks. No size may be 0. 16-bit operands are widened as they are packed, unless
// `in_pairs` asks that bfloat16 be multiplied as it is. Sums are float32 either way, and a result is rounded once.
void blocked_matmul(const Product& product, In a, In b, In bias, Out out, bool in_pairs);

}  // namespace meshgrad::kernels::cpu
