// The layouts in which check_op tries an op. Every rank makes the same choices.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad::internal {

// Placements for each input.
using TrialLayout = std::vector<Placements>;

// Every combination of Replicate, Shard and, for floats, Partial, or a sample of `most`. The simplest come first.
std::vector<TrialLayout> trial_layouts(const TensorList& inputs, int most);

// A new leaf with the values of `replicated`. Along Partial axes its addends are unequal and of both signs, yet sum
// exactly, so that ties stay ties.
DistTensor trial_tensor(const DistTensor& replicated, const Placements& placements);

}  // namespace meshgrad::internal
