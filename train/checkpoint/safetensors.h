#pragma once

#include <map>
#include <string>
#include <vector>

#include "meshgrad/runtime/dense_tensor.h"

namespace meshgrad {

// A safetensors file, opened by each rank for itself. Opening checks every tensor's dtype, shape and byte range, and
// refuses a header of more than 16 MiB or 4 levels of nesting.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::string& path);

  // In alphabetical order.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return entries_.contains(name); }

  // A host tensor over the mapped file. With from_dense, a rank reads only its own shard of it.
  DenseTensor read(const std::string& name) const;

 private:
  struct Entry {
    std::string dtype;
    Shape shape;
    std::int64_t first;
    std::int64_t end;
  };

  std::string path_;
  DenseTensor data_;
  std::map<std::string, Entry> entries_;
};

}  // namespace meshgrad
