#include "meshgrad/runtime/internal/log.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/internal/globals.h>
#include <absl/log/log.h>

#include "meshgrad/runtime/internal/settings.h"
#include "meshgrad/runtime/runtime.h"

namespace meshgrad::internal {

void write_log(const char* file, int line, int level, std::string_view message) {
  // abseil may be initialised only once, so an application that does it for itself must get there first.
  if (!absl::log_internal::IsInitialized()) {
    absl::InitializeLog();
    absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  }
  LOG(INFO).AtLocation(file, line).WithVerbosity(level) << "[rank " << world_rank() << "] " << message;
}

void start_logging() {
  if (const int level = static_cast<int>(number_setting("MESHGRAD_V", 0)); level > 0) absl::SetGlobalVLogLevel(level);
}

}  // namespace meshgrad::internal
