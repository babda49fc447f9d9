#include "images/idx.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <memory>

#include "meshgrad/runtime/error.h"

namespace images {
namespace {

using meshgrad::Error;

struct Array {
  std::string path;
  std::vector<std::int64_t> shape;
  std::vector<std::uint8_t> bytes;
};

// zlib passes a file that is not compressed through as it is.
std::vector<std::uint8_t> decompress(const std::string& path) {
  if (std::error_code error; !std::filesystem::is_regular_file(path, error))
    throw Error("cannot open " + path + ": " + (error ? error.message() : "it is not a regular file"));
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw Error("cannot open " + path + ": " + std::strerror(errno));
  std::vector<std::uint8_t> bytes;
  std::vector<std::uint8_t> block(1 << 20);
  for (int count = 1; count > 0;) {
    count = gzread(file.get(), block.data(), block.size());
    // After every read, since the next one forgets that the file ended too soon.
    int status = Z_OK;
    const char* message = gzerror(file.get(), &status);
    if (status != Z_OK) throw Error(absl::StrCat("cannot read ", path, ": ", absl::StripPrefix(message, path + ": ")));
    bytes.insert(bytes.end(), block.begin(), block.begin() + count);
  }
  return bytes;
}

// Two zeros, 8 for unsigned bytes, the number of dims, each size as a big-endian uint32, and then the data.
Array read_array(const std::string& stem, int ndim) {
  std::error_code ignored;
  const bool is_plain = !std::filesystem::exists(stem + ".gz", ignored) && std::filesystem::exists(stem, ignored);
  Array array{is_plain ? stem : stem + ".gz"};
  std::vector<std::uint8_t>& bytes = array.bytes;
  bytes = decompress(array.path);
  const int header = 4 + 4 * ndim;
  if (std::ssize(bytes) < header || bytes[0] != 0 || bytes[1] != 0 || bytes[2] != 8 || bytes[3] != ndim)
    throw Error(absl::StrCat(array.path, " is not an IDX file of bytes with ", ndim, ndim == 1 ? " dim" : " dims"));
  double declared = 1;  // cannot overflow
  for (int at = 4; at < header; at += 4) {
    array.shape.push_back(std::int64_t{bytes[at]} << 24 | bytes[at + 1] << 16 | bytes[at + 2] << 8 | bytes[at + 3]);
    declared *= static_cast<double>(array.shape.back());
  }
  bytes.erase(bytes.begin(), bytes.begin() + header);
  if (declared != static_cast<double>(bytes.size())) {
    throw Error(
        absl::StrCat(array.path, " declares ", absl::StrJoin(array.shape, " x "), " bytes but holds ", bytes.size()));
  }
  if (bytes.empty()) throw Error(array.path + " is empty");
  return array;
}

}  // namespace

LabelledImages read_idx(const std::string& folder, const std::string& part) {
  Array pixels = read_array(folder + '/' + part + "-images-idx3-ubyte", 3);
  Array labels = read_array(folder + '/' + part + "-labels-idx1-ubyte", 1);
  if (pixels.shape[0] != labels.shape[0]) {
    throw Error(absl::StrCat(pixels.path, " has ", pixels.shape[0], " images, but ", labels.path, " has ",
                             labels.shape[0], " labels"));
  }
  return {pixels.shape[1], pixels.shape[2], std::move(pixels.bytes), std::move(labels.bytes)};
}

}  // namespace images
