#include "meshgrad/train/checkpoint/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>

#include "meshgrad/runtime/internal/dims.h"
#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/train/checkpoint/mapped_file.h"

namespace meshgrad {
namespace {

using internal::fail;
using Json = nlohmann::json;

constexpr std::uint64_t kLargestHeader = 16 << 20;
constexpr int kDeepestNesting = 4;

std::optional<DType> dtype_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"BOOL", "U8", "I32", "I64", "F16", "BF16", "F32", "F64"};
  const auto* found = std::ranges::find(kNames, name);
  return found == std::end(kNames) ? std::nullopt : std::optional(static_cast<DType>(found - kNames));
}

// Checked before parsing, which would otherwise build the whole nest.
void check_nesting(std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (!quoted) depth += int{c == '{' || c == '['} - int{c == '}' || c == ']'};
    if (depth > kDeepestNesting) fail("its header nests more than ", kDeepestNesting, " levels deep");
  }
}

Shape numbers_in(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array()) fail("it has no list called ", field);
  Shape numbers;
  for (const Json& number : *list) {
    if (!number.is_number_unsigned() || number.get<std::uint64_t>() > INT64_MAX)
      fail("its ", field, " must be whole numbers");
    numbers.push_back(number.get<std::int64_t>());
  }
  return numbers;
}

// Keeps the file mapped for a tensor that lies in it.
class Window final : public internal::Storage {
 public:
  explicit Window(DenseTensor bytes)
      : Storage(static_cast<std::byte*>(bytes.raw_data()), Device::kCpu), bytes_(std::move(bytes)) {}

 private:
  DenseTensor bytes_;
};

}  // namespace

SafetensorsFile::SafetensorsFile(const std::string& path) : path_(path) {
  const DenseTensor file = map_file(path);
  std::string culprit;
  try {
    std::uint64_t length = 0;
    if (file.numel() < 8) fail("it has only ", file.numel(), " bytes");
    std::memcpy(&length, file.raw_data(), 8);
    if (length > kLargestHeader) fail("its header declares ", length, " bytes, and the limit is ", kLargestHeader);
    const std::int64_t header_end = 8 + static_cast<std::int64_t>(length);
    if (header_end > file.numel()) fail("its header declares ", length, " bytes, but ", file.numel() - 8, " follow");
    const std::string_view text(static_cast<const char*>(file.raw_data()) + 8, length);
    check_nesting(text);
    const Json header = Json::parse(text, nullptr, false);
    if (!header.is_object()) fail("its header is not a JSON object");
    data_ = file.view({file.numel() - header_end}, header_end);

    std::map<std::int64_t, std::pair<std::int64_t, std::string>> ranges;
    for (const auto& [name, item] : header.items()) {
      if (name == "__metadata__") continue;
      culprit = "the tensor " + name + ": ";
      if (!item.is_object() || !item.contains("dtype") || !item["dtype"].is_string()) fail("it has no dtype");
      const Shape offsets = numbers_in(item, "data_offsets");
      if (offsets.ndim() != 2 || offsets[0] > offsets[1]) fail("its data_offsets are not a range");
      const Entry entry{item["dtype"].get<std::string>(), numbers_in(item, "shape"), offsets[0], offsets[1]};
      internal::check_shape(entry.shape);
      if (entry.end > data_.numel())
        fail("it ends at byte ", entry.end, ", but only ", data_.numel(), " follow the header");
      if (const auto dtype = dtype_named(entry.dtype);
          dtype && entry.shape.numel() * element_size(*dtype) != entry.end - entry.first) {
        fail(*dtype, entry.shape, " does not take ", entry.end - entry.first, " bytes");
      }
      if (entry.first < entry.end) {
        const auto after = ranges.upper_bound(entry.first);  // ranges are keyed by their ends
        if (after != ranges.end() && after->second.first < entry.end) fail("it overlaps ", after->second.second);
        ranges[entry.end] = {entry.first, name};
      }
      entries_.emplace(name, entry);
    }
  } catch (const Error& error) {
    fail(path, " is not a whole safetensors file: ", culprit, error.what());
  }
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> result;
  result.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) result.push_back(name);
  return result;
}

DenseTensor SafetensorsFile::read(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(path_, " has no tensor called ", name);
  const Entry& entry = found->second;
  const std::optional<DType> dtype = dtype_named(entry.dtype);
  if (!dtype) fail(path_, ": the tensor ", name, " is ", entry.dtype, ", which meshgrad does not have");
  DenseTensor bytes = data_.view({entry.end - entry.first}, entry.first);
  if (reinterpret_cast<std::uintptr_t>(bytes.raw_data()) % element_size(*dtype) != 0) bytes = bytes.clone();
  return {internal::Ref<internal::Storage>(new Window(std::move(bytes))), entry.shape, *dtype};
}

}  // namespace meshgrad
