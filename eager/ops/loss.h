#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

enum class Reduction : std::uint8_t { kMean, kSum, kNone };

struct CrossEntropyOptions {
  Reduction reduction = Reduction::kMean;  // the mean is over the targets that are not ignored, on all ranks together
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
};

// The classes are the last dim of `logits`, and the integer `targets` have its other dims. Logits that are sharded by
// class are never gathered: two small all-reduces do instead. The loss of 16-bit logits is float32.
DistTensor cross_entropy(const DistTensor& logits, const DistTensor& targets, const CrossEntropyOptions& options = {});

DistTensor mse_loss(const DistTensor& input, const DistTensor& target, Reduction reduction = Reduction::kMean);

}  // namespace meshgrad
