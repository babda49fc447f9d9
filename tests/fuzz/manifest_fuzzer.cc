// Whatever the manifest reader accepts must be written and read back unchanged.
#include <cstdlib>

#include "meshgrad/runtime/error.h"
#include "meshgrad/train/checkpoint/internal/manifest.h"

namespace {

namespace internal = meshgrad::internal;

void read_manifest(std::string_view text) {
  internal::Manifest manifest;
  try {
    manifest = internal::parse_manifest(text);
  } catch (const meshgrad::Error&) {
    return;
  }
  const std::string written = internal::manifest_text(manifest);
  if (internal::manifest_text(internal::parse_manifest(written)) != written) std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  read_manifest({data, size});
  // With its checksum put right, since no mutation would otherwise reach the parser.
  read_manifest(internal::seal_manifest({data, size}));
  return 0;
}
