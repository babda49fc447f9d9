#include "meshgrad/runtime/internal/shared_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/internal/host.h"
#include "meshgrad/runtime/internal/settings.h"

namespace meshgrad::internal {
namespace {

// How the other members find the first one's file.
struct Offer {
  std::int64_t host = 0;
  std::int64_t pid = 0;
  std::int64_t fd = 0;
  std::int64_t token = 0;

  std::string name() const { return text("meshgrad-", token); }
};

template <std::size_t kCount>
std::array<std::int64_t, kCount> sum_over(Transport& messages, std::array<std::int64_t, kCount> values) {
  const DenseTensor buffer = DenseTensor::empty({kCount}, DType::kInt64);
  std::ranges::copy(values, buffer.data<std::int64_t>());
  messages.all_reduce(buffer, buffer, ReduceOp::kSum, Mode::kBlocking);
  std::copy_n(buffer.data<std::int64_t>(), kCount, values.begin());
  return values;
}

Offer create_file(std::int64_t bytes) {
  Offer offer{host_position().first_rank, getpid(), -1, std::chrono::system_clock::now().time_since_epoch().count()};
  const int fd = memfd_create(offer.name().c_str(), MFD_CLOEXEC);
  if (fd >= 0 && ftruncate(fd, bytes) != 0) {
    close(fd);
  } else {
    offer.fd = fd;
  }
  return offer;
}

int open_file(const Offer& offer) {
  if (offer.host != host_position().first_rank) return -1;
  // In another container, the same numbers may name somebody else's file.
  const std::string path = text("/proc/", offer.pid, "/fd/", offer.fd);
  std::array<char, 128> target{};
  if (readlink(path.c_str(), target.data(), target.size() - 1) < 0) return -1;
  if (!std::string_view(target.data()).starts_with("/memfd:" + offer.name())) return -1;
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

}  // namespace

std::byte* map_shared_region(Transport& messages, int index, std::int64_t bytes) {
  const Offer own = index == 0 ? create_file(bytes) : Offer();
  const auto [host, pid, first_fd, token] = sum_over(messages, std::array{own.host, own.pid, own.fd, own.token});
  const int fd = index == 0 ? static_cast<int>(own.fd) : open_file({host, pid, first_fd, token});
  const bool refuses = fd < 0 || switch_setting("MESHGRAD_NO_SHARED_MEMORY");
  void* const region = refuses ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  const auto [failures] = sum_over(messages, std::array{std::int64_t{region == MAP_FAILED}});
  if (fd >= 0) close(fd);
  if (failures == 0) return static_cast<std::byte*>(region);
  if (region != MAP_FAILED) munmap(region, bytes);
  return nullptr;
}

}  // namespace meshgrad::internal
