#include "meshgrad/train/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad {
namespace {

class Mapping final : public internal::Storage {
 public:
  Mapping(void* data, std::size_t bytes) : Storage(static_cast<std::byte*>(data), Device::kCpu), bytes_(bytes) {}
  ~Mapping() override { munmap(data, bytes_); }

 private:
  std::size_t bytes_;
};

struct OpenFile {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  explicit OpenFile(const std::string& path) : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }

  int descriptor;
};

}  // namespace

DenseTensor map_file(const std::string& path) {
  const OpenFile file(path);
  struct stat status{};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0)
    internal::fail("cannot open ", path, ": ", std::strerror(errno));
  if (!S_ISREG(status.st_mode))
    internal::fail("cannot read ", path, ": it is ", S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  if (status.st_size == 0) return DenseTensor::empty({0}, DType::kUInt8);
  void* data = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.descriptor, 0);
  if (data == MAP_FAILED) internal::fail("cannot map ", path, ": ", std::strerror(errno));
  return {internal::Ref<internal::Storage>(new Mapping(data, status.st_size)), {status.st_size}, DType::kUInt8};
}

}  // namespace meshgrad
