#pragma once

#include <map>
#include <string>
#include <vector>

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

// A safetensors file, opened by each rank for itself. Opening checks every tensor's dtype, shape and byte range, and
// refuses a header of more than 16 MiB, 2^19 values or 4 levels of nesting.
class SafetensorsFile {
 public:
  // A path that ends in ".json" is a Hugging Face index, and stands for all the files that it names.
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
    DenseTensor bytes;
  };

  void open_file();
  void open_index();

  std::string path_;
  std::map<std::string, Entry> entries_;
};

// Writes whole tensors to one file, which all ranks must see, making its folder if need be. Each rank writes its own
// shards, and the file appears only once it is complete. Every rank makes the call, and an error on one is thrown on
// all.
void save_safetensors(const std::string& path, const NamedTensors& tensors);

}  // namespace meshgrad
