#pragma once

#include <optional>

#include "meshgrad/runtime/device.h"
#include "meshgrad/runtime/dtype.h"

namespace meshgrad {

// The nominal rate of dense matrix products in `dtype` on this rank's device, in operations a second, where a multiply
// and an add are two. For a GPU it is the maker's figure. For the CPU it is this rank's threads, times the clock, times
// two fused multiply-adds a cycle on the widest vectors of float32, or the rate of its bfloat16 instructions. It is
// nothing for a device that is not known.
std::optional<double> peak_flops(Device device, DType dtype);

}  // namespace meshgrad
