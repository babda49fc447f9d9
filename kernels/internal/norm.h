// Normalisation of rows, and the fused kernels that end in it. For floats. The variance is biased, and is taken about
// the mean, so it stays accurate when the mean is large.
#pragma once

#include "meshgrad/kernels/internal/indexing.h"

namespace meshgrad::kernels {

// y = (x - mean) / sqrt(variance + eps) * scale + bias over rows of `columns` elements, which is at least 1.
struct Norm {
  std::int64_t columns = 1;
  double eps = 0;
  bool centered = true;  // false for RMS norm, where the mean is taken as 0
  DenseTensor scale;     // optional, [columns], of x's dtype
  DenseTensor bias;      // likewise

  void show_tensors(DeviceCheck& check) const { check(scale, bias); }
};

// (norm, x, y, stats): wide stats[rows, 2] gets each row's mean and 1 / sqrt(variance + eps).
inline constinit Kernel<const Norm&, In, Out, Out> layer_norm{"layer_norm"};

// (norm, g, x, stats, dx, dscale, dbias): dscale and dbias are optional, of x's dtype, and zero if there are no rows.
// The norm's bias and eps are not read.
inline constinit Kernel<const Norm&, In, In, In, Out, Out, Out> layer_norm_grad{"layer_norm_grad"};

// A whole table [entries, columns] and one id for each row of the output.
struct Lookup {
  DenseTensor ids;
  DenseTensor table;
  const char* label = "";  // as in IdRange

  void show_tensors(DeviceCheck& check) const { check(ids, table); }
};

// (norm, lookups, y): the norm of the sum of one or more lookups, in one pass over memory.
inline constinit Kernel<const Norm&, std::span<const Lookup>, Out> embedding_layer_norm{"embedding_layer_norm"};

// (norm, product, relu, residual, y, mean, variance): the norm of (relu ? max(product, 0) : product) + residual, in one
// pass over memory. All have one dtype. y may be `product`. The mean and the variance have one element for each row.
inline constinit Kernel<const Norm&, In, bool, In, Out, Out, Out> residual_layer_norm{"residual_layer_norm"};

}  // namespace meshgrad::kernels
