#pragma once

#include <cstdint>

namespace meshgrad {

// How values are combined, over a dim or over ranks. For bool, sum and max are "or", and min is "and".
enum class ReduceOp : std::uint8_t { kSum, kMax, kMin };

}  // namespace meshgrad
