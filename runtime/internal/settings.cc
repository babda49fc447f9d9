#include "meshgrad/runtime/internal/settings.h"

#include <absl/strings/numbers.h>

#include <cmath>
#include <cstdlib>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {

double number_setting(const char* name, double fallback) {
  const char* given = std::getenv(name);
  if (given == nullptr || *given == '\0') return fallback;
  double value = 0;
  if (!absl::SimpleAtod(given, &value) || !std::isfinite(value) || value < 0) {
    fail(name, " must be a number that is not negative, but it is \"", given, '"');
  }
  return value;
}

bool switch_setting(const char* name) {
  const std::string_view given = std::getenv(name) != nullptr ? std::getenv(name) : "";
  if (!given.empty() && given != "0" && given != "1") fail(name, " must be 0 or 1, but it is \"", given, '"');
  return given == "1";
}

}  // namespace meshgrad::internal
