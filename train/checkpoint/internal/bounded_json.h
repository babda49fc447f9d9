// JSON from files that may be damaged or hostile.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "meshgrad/runtime/shape.h"

namespace meshgrad::internal {

using Json = nlohmann::json;

struct JsonLimits {
  std::size_t bytes;
  std::size_t values;
  int depth;
};

// Checks the limits before it builds anything. Errors call the text `what`.
Json parse_object(std::string_view text, const JsonLimits& limits, const char* what);

// Fields that must be there, and of their type. Counts are from 0 to INT64_MAX.
const Json& object_in(const Json& object, const char* field);
const Json& list_in(const Json& object, const char* field);
const std::string& text_in(const Json& object, const char* field);
std::int64_t count_in(const Json& object, const char* field);
Shape counts_in(const Json& object, const char* field);

// Compact text. A string that is not UTF-8 is an Error.
std::string json_text(const Json& json);

}  // namespace meshgrad::internal
