// Whatever the safetensors readers accept must lie within the file, and an index must not lead out of its folder.
#include <cstdlib>

#include "meshgrad/runtime/error.h"
#include "meshgrad/train/checkpoint/internal/safetensors_format.h"

namespace {

namespace internal = meshgrad::internal;

void read_file(std::string_view file) try {
  for (const auto& [name, tensor] : internal::parse_safetensors(file)) {
    if (tensor.first < 8 || tensor.first > tensor.end || tensor.end > std::ssize(file)) std::abort();
    const auto dtype = internal::dtype_stored_as(tensor.dtype);
    if (dtype && tensor.shape.numel() * element_size(*dtype) != tensor.end - tensor.first) std::abort();
  }
} catch (const meshgrad::Error&) {
  return;
}

void read_index(std::string_view text) try {
  for (const auto& [name, file] : internal::parse_safetensors_index(text)) {
    if (file.find('/') != std::string::npos) std::abort();
  }
} catch (const meshgrad::Error&) {
  return;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  read_file({data, size});
  read_index({data, size});
  // As a header with its length put right, since few mutations would otherwise reach the parser.
  const std::uint64_t length = size;
  read_file(std::string(reinterpret_cast<const char*>(&length), sizeof length).append(data, size).append(64, '\0'));
  return 0;
}
