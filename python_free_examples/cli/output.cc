#include "cli/output.h"

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "meshgrad/runtime/error.h"
#include "meshgrad/runtime/runtime.h"

namespace cli {

void print(std::string_view text) {
  if (meshgrad::world_rank() != 0 || text.empty()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw meshgrad::Error(std::string("cannot write to standard output: ") + std::strerror(errno));
}

void warn(const std::string& message) {
  if (meshgrad::world_rank() == 0) std::fprintf(stderr, "warning: %s\n", message.c_str());
}

}  // namespace cli
