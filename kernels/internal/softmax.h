// Softmax and the pieces of cross-entropy, for floats. Logits may be -infinity.
#pragma once

#include "meshgrad/kernels/internal/indexing.h"

namespace meshgrad::kernels {

// (x, dim, log, out): softmax, or its logarithm.
inline constinit Kernel<In, int, bool, Out> softmax{"softmax"};

// (g, y, dim, log, dx), where y is the forward output.
inline constinit Kernel<In, In, int, bool, Out> softmax_grad{"softmax_grad"};

// A shard of logits [rows..., classes], whose last dim is `classes` of the whole.
struct Logits {
  DenseTensor values;
  DenseTensor targets;  // int64 [rows...]: global class ids
  DenseTensor shift;    // wide [rows...]: each row's maximum over all shards
  IdRange classes;
  std::int64_t ignore_index = -100;

  void show_tensors(DeviceCheck& check) const { check(values, targets, shift); }
};

// (logits, stats): with z = values - shift, wide stats[rows..., 3] holds this shard's sum of exp(z), z at the target
// (0 if another shard has it) and sum of z. An ignored row gives three zeros, whatever its values. Any other target
// outside the classes is an error in the data.
inline constinit Kernel<const Logits&, Out> cross_entropy_stats{"cross_entropy_stats"};

// (logits, g, dx): with g shaped like stats, dx = g0 exp(z) + g1 [class is the target] + g2, and 0 in ignored rows.
inline constinit Kernel<const Logits&, In, Out> cross_entropy_stats_grad{"cross_entropy_stats_grad"};

}  // namespace meshgrad::kernels
