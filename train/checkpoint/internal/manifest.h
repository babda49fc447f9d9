// A checkpoint's table of contents. docs/checkpoints.md defines the format.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "meshgrad/eager/random.h"

namespace meshgrad::internal {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr int kFormatVersion = 1;

struct Manifest {
  // A box of a tensor, stored row-major in one file.
  struct Piece {
    Box box;
    std::int64_t file = 0;
    std::int64_t crc32c = 0;
  };
  struct Tensor {
    DType dtype = DType::kFloat32;
    Shape shape;
    std::vector<Piece> pieces;
  };

  // For any version but kFormatVersion, nothing else is read.
  std::int64_t version = kFormatVersion;
  std::int64_t step = 0;
  RandomState random;
  std::map<std::string, std::string> notes;
  std::map<std::string, Tensor> tensors;
};

std::string manifest_text(const Manifest& manifest);

// Checks its checksum, and that each tensor's pieces cover it exactly once.
Manifest parse_manifest(std::string_view text);

// Puts the opening brace and the checksum before the rest of a manifest's text.
std::string seal_manifest(std::string_view rest);

std::int64_t checksum(std::string_view bytes);

// Where a piece is: the name of its file, and its name in there.
std::string piece_file(std::int64_t file);
std::string piece_name(const std::string& tensor, const Box& box);

}  // namespace meshgrad::internal
