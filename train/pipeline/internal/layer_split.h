#pragma once

#include <vector>

namespace meshgrad::internal {

// The first layer of each of `stages * chunks` chunks, and then `layers`. No chunk is empty. With no costs, the chunks
// differ by at most one layer; with one cost for each layer, the stages' sums come close to each other.
std::vector<int> split_layers(int layers, const std::vector<double>& costs, int stages, int chunks);

}  // namespace meshgrad::internal
