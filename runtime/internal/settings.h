// Settings from environment variables. Read each once, at start-up or into a static, never on a hot path.
#pragma once

namespace meshgrad::internal {

// The variable as a number that is not negative, or `fallback` if it is unset or empty.
double number_setting(const char* name, double fallback);

// Whether the variable is 1. It may also be 0, empty or unset.
bool switch_setting(const char* name);

}  // namespace meshgrad::internal
