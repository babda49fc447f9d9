#include "meshgrad/runtime/dtype.h"

#include <array>

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad {
namespace {

constexpr std::array<std::string_view, 8> kNames{"bool",    "uint8",    "int32",   "int64",
                                                 "float16", "bfloat16", "float32", "float64"};

}  // namespace

std::string_view to_string(DType dtype) { return kNames.at(static_cast<std::size_t>(dtype)); }

DType parse_dtype(std::string_view name) {
  std::string known;
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<DType>(i);
    known.append(i == 0 ? "" : ", ").append(kNames[i]);
  }
  internal::fail("unknown dtype \"", name, "\": use one of ", known);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace meshgrad
