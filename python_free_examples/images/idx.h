// Labelled images in IDX files, the format of MNIST and Fashion-MNIST.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace images {

struct LabelledImages {
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::vector<std::uint8_t> pixels;  // [size, height, width]
  std::vector<std::uint8_t> labels;

  std::int64_t size() const { return std::ssize(labels); }
};

// Reads <part>-images-idx3-ubyte and <part>-labels-idx1-ubyte, each with or without ".gz".
LabelledImages read_idx(const std::string& folder, const std::string& part);

}  // namespace images
