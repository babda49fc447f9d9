#pragma once

#include <string>

#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad {

// A file's bytes as a uint8 host tensor. They are mapped, so a rank reads only what it touches, and the ranks of a host
// share them. Writes to the tensor never reach the file.
DenseTensor map_file(const std::string& path);

}  // namespace meshgrad
