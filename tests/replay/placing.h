// The layouts in which a case's tensors are tried. Every rank makes the same choices.
#pragma once

#include <random>

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "replay/case.h"

namespace meshgrad::replay {

using Random = std::mt19937_64;

// Placements for each input.
using Combination = std::vector<Placements>;

Placements random_placements(const Value& value, const Mesh& mesh, Random& random);

// Every combination, or a sample of 200 where there are more. All Replicate comes first.
std::vector<Combination> combinations_for(const std::vector<Value>& inputs, const Mesh& mesh, Random& random);

// The dtype that a value has when float64 stands for `precision`.
inline DType dtype_at(const Value& value, DType precision) {
  return value.dtype == DType::kFloat64 ? precision : value.dtype;
}

// The value as a leaf on the default device. Along Partial axes its addends are unequal and of both signs, and differ
// from it by multiples of 1/64.
DistTensor place(const Value& value, DType precision, const Mesh& mesh, const Placements& placements, Random& random);

}  // namespace meshgrad::replay
