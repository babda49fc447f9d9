// The names under which a timed dry run is told of kernels' work.
#pragma once

#include <string_view>
#include <vector>

namespace meshgrad::kernels {

// In alphabetical order. Some kernels have none of their own: a convolution, for one, is told of as "matmul".
std::vector<std::string_view> names_of_work();

}  // namespace meshgrad::kernels
