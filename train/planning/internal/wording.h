#pragma once

#include <absl/strings/str_format.h>

#include <cstdint>
#include <string>

namespace meshgrad::internal {

inline std::string seconds_in_words(double seconds) {
  return seconds < 1 ? absl::StrFormat("%.2f ms", seconds * 1e3) : absl::StrFormat("%.2f s", seconds);
}

inline std::string bytes_in_words(std::int64_t bytes) {
  const auto count = static_cast<double>(bytes);
  if (count < 0x1p10) return absl::StrFormat("%d bytes", bytes);
  if (count < 0x1p20) return absl::StrFormat("%.1f KiB", count * 0x1p-10);
  return count < 0x1p30 ? absl::StrFormat("%.1f MiB", count * 0x1p-20) : absl::StrFormat("%.1f GiB", count * 0x1p-30);
}

}  // namespace meshgrad::internal
