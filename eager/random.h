// Random numbers. An element's value depends only on the seed, on how many draws came before, and on its global index:
// never on the layout, the number of ranks or the device. Every rank makes every draw, even outside the mesh.
#pragma once

#include "meshgrad/eager/creation.h"

namespace meshgrad {

// All that decides the next draw. It is the same on every rank.
struct RandomState {
  std::uint64_t seed = 0;
  std::uint64_t draws = 0;
  // For a micro-batch: its first row in the batch. Tensors draw as if their dim 0 started there.
  std::int64_t first_row = 0;

  bool operator==(const RandomState&) const = default;
};

// Starts the draws afresh. A program that never calls it has the seed 0.
void manual_seed(std::uint64_t seed);
RandomState random_state();
void set_random_state(const RandomState& state);

// Uniform in [0, 1), standard normal, and int64 in [low, high).
DistTensor rand(const Shape& shape, const Mesh& mesh, const Placements& placements = {},
                const TensorOptions& options = {});
DistTensor randn(const Shape& shape, const Mesh& mesh, const Placements& placements = {},
                 const TensorOptions& options = {});
DistTensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const Mesh& mesh,
                   const Placements& placements = {}, Device device = default_device());

// Zeroes each element with probability `p`, and scales the others by 1 / (1 - p). It draws nothing if p is 0 or
// `training` is false.
DistTensor dropout(const DistTensor& x, double p, bool training = true);

}  // namespace meshgrad
