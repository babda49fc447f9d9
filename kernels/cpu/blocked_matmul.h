#pragma once

#include "meshgrad/kernels/internal/matmul.h"

namespace meshgrad::kernels::cpu {

// The matmul kernel for float or double, on packed blocks. No size may be 0, and the bias may be null.
template <class T>
void blocked_matmul(const Product& product, const T* a, const T* b, const T* bias, T* out);

}  // namespace meshgrad::kernels::cpu
