// Products in which a has so few rows, as in decoding, that their time is that of reading b from memory. They read it
// once, in place, and widen any 16-bit elements in registers.
#pragma once

#include "meshgrad/kernels/internal/matmul.h"

namespace meshgrad::kernels::cpu {

bool is_thin(const Product& product, DType dtype);

// The matmul kernel for such a product. No size may be 0.
void thin_matmul(const Product& product, In a, In b, In bias, Out out);

}  // namespace meshgrad::kernels::cpu
