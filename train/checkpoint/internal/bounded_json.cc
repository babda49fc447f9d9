#include "meshgrad/train/checkpoint/internal/bounded_json.h"

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::internal {
namespace {

void check_limits(std::string_view text, const JsonLimits& limits, const char* what) {
  if (text.size() > limits.bytes) fail(what, " has ", text.size(), " bytes, and the limit is ", limits.bytes);
  int depth = 0;
  std::size_t values = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    const bool opens = c == '{' || c == '[';
    depth += int{opens} - int{c == '}' || c == ']'};
    if (depth > limits.depth) fail(what, " nests more than ", limits.depth, " levels deep");
    if ((opens || c == ',') && ++values > limits.values) fail(what, " holds more than ", limits.values, " values");
  }
}

const Json& field_in(const Json& object, const char* field, Json::value_t type, const char* kind) {
  const auto found = object.find(field);
  if (found == object.end() || found->type() != type) fail("it has no ", kind, field);
  return *found;
}

std::int64_t count_of(const Json& number, const char* field) {
  if (!number.is_number_unsigned() || number.get<std::uint64_t>() > INT64_MAX)
    fail("its ", field, " must be whole numbers");
  return number.get<std::int64_t>();
}

}  // namespace

Json parse_object(std::string_view text, const JsonLimits& limits, const char* what) {
  check_limits(text, limits, what);
  Json json;
  try {
    json = Json::parse(text);
  } catch (const Json::parse_error& error) {
    // Not its message, which quotes a token of any length.
    fail(what, " is not valid JSON at byte ", error.byte);
  } catch (const Json::out_of_range&) {
    fail(what, " holds a number that is too large");
  }
  if (!json.is_object()) fail(what, " is not a JSON object");
  return json;
}

const Json& object_in(const Json& object, const char* field) {
  return field_in(object, field, Json::value_t::object, "object called ");
}

const Json& list_in(const Json& object, const char* field) {
  return field_in(object, field, Json::value_t::array, "list called ");
}

const std::string& text_in(const Json& object, const char* field) {
  return field_in(object, field, Json::value_t::string, "").get_ref<const std::string&>();
}

std::int64_t count_in(const Json& object, const char* field) {
  return count_of(field_in(object, field, Json::value_t::number_unsigned, "whole number called "), field);
}

Shape counts_in(const Json& object, const char* field) {
  Shape counts;
  for (const Json& number : list_in(object, field)) counts.push_back(count_of(number, field));
  return counts;
}

std::string json_text(const Json& json) {
  try {
    return json.dump();
  } catch (const Json::type_error&) {
    fail("names and notes must be UTF-8 text");
  }
}

}  // namespace meshgrad::internal
