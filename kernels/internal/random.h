// Random fills. An element's bits never depend on where its shard starts or ends.
#pragma once

#include "meshgrad/kernels/internal/kernel.h"
#include "meshgrad/kernels/internal/philox.h"

namespace meshgrad::kernels {

// One draw for a whole tensor of `shape`, of which the kernel's tensor is the box that starts at `offset`. Only the
// strides of `shape` matter, so offset[0] may lie past its end, as a micro-batch's does.
struct Draw {
  RandomKey key;
  Shape shape;
  Shape offset;
};

// (draw, out): unit_interval of the element's word, with 8 bits for bfloat16, 11 for float16 and otherwise 24.
inline constinit Kernel<const Draw&, Out> random_uniform{"random_uniform"};

// (draw, mean, deviation, out): Box-Muller in float32. Words 2j and 2j + 1 of a block give u and v by unit_interval and
// r = sqrt(-2 log(1 - u)); their elements get r cos(2 pi v) and r sin(2 pi v), then scaled and shifted in the wide
// type.
inline constinit Kernel<const Draw&, double, double, Out> random_normal{"random_normal"};

// (draw, low, high, out): int64 in [low, high). Element i takes all of block i: low + (word 1 * 2^32 + word 0) % range.
inline constinit Kernel<const Draw&, std::int64_t, std::int64_t, Out> random_integers{"random_integers"};

// (draw, p, x, out): x * (1 / (1 - p)) where the element's word is at least dropout_threshold(p), and otherwise 0.
inline constinit Kernel<const Draw&, double, In, Out> dropout{"dropout"};

}  // namespace meshgrad::kernels
