#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {

namespace fs = std::filesystem;

inline std::string contents(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path).rdbuf();
  return bytes.str();
}

inline std::string safetensors(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

// Gives each test a folder that all ranks share, with a space and an accent in its name.
class InFolder : public testing::Test {
 protected:
  void SetUp() override {
    const int job = item<int>(full({}, getpid(), ranks_from(0, 1), {}, {DType::kInt32}));
    folder_ = testing::TempDir() + "meshgrad café " + std::to_string(job);
    once([&] { fs::create_directories(folder_); });
  }
  void TearDown() override {
    once([&] { fs::remove_all(folder_); });
  }

  template <class Body>
  static void once(const Body& body) {
    barrier();
    if (world_rank() == 0) body();
    barrier();
  }

  std::string at(const std::string& name) const { return folder_ + '/' + name; }

  std::string write(const std::string& name, const std::string& bytes) const {
    once([&] {
      fs::create_directories(fs::path(at(name)).parent_path());
      std::ofstream(at(name)) << bytes;
    });
    return at(name);
  }

  void flip_last_byte(const std::string& name) const {
    std::string bytes = contents(at(name));
    bytes.back() ^= 1;
    write(name, bytes);
  }

  std::string folder_;
};

}  // namespace meshgrad::test
