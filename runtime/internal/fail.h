#pragma once

#include <sstream>
#include <string>

#include "meshgrad/runtime/error.h"

namespace meshgrad::internal {

// The parts, streamed one after another.
template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

// Throws an Error whose message is the parts. Say what went wrong and what to change.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

}  // namespace meshgrad::internal
