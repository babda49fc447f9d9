#pragma once

#include <string>
#include <string_view>

namespace cli {

// Rank 0 writes to standard output at once, and throws if it cannot. Other ranks do nothing.
void print(std::string_view text);
// The same for a line on standard error.
void warn(const std::string& message);

}  // namespace cli
