#pragma once

#include "meshgrad/kernels/internal/matmul.h"

namespace meshgrad::kernels::cpu {

// Whether oneDNN multiplies this dtype with the CPU's own instructions for it.
bool onednn_is_native(DType dtype);

bool onednn_has_amx();

// Whether oneDNN runs on AVX2 because the CPU has nothing wider.
bool onednn_lacks_avx512();

// The matmul kernel for a native dtype. No size may be 0.
void onednn_matmul(const Product& product, In a, In b, In bias, Out out);

}  // namespace meshgrad::kernels::cpu
