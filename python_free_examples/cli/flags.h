// What the programs' command lines share. Each call is collective, and a bad flag is reported once and ends the job.
#pragma once

#include <absl/flags/flag.h>

#include <cmath>
#include <optional>
#include <source_location>

#include "meshgrad/dist_tensor/mesh.h"
#include "meshgrad/runtime/device.h"

namespace cli {

// For a flag to which an empty value means something. The flag library takes that as no value in an optional string.
struct Text {
  std::optional<std::string> given;
};
inline bool AbslParseFlag(std::string_view text, Text* flag, std::string* /*error*/) {  // NOLINT(*-identifier-naming)
  flag->given = text;
  return true;
}
inline std::string AbslUnparseFlag(const Text& flag) { return flag.given.value_or(""); }  // NOLINT(*-identifier-naming)

// --help lists the flags of the calling file's folder.
void parse(int argc, char** argv, const char* purpose, std::source_location caller = std::source_location::current());
// The same for a program that takes arguments beside its flags, which it returns.
std::vector<std::string> parse_with_arguments(int argc, char** argv, const char* purpose,
                                              std::source_location caller = std::source_location::current());

// Refuses ranks that were given different values of a flag. Of `paths` it compares only whether they were given, and it
// leaves out those that only rank 0 uses, and the flag library's own, such as --v.
void check_same_flags(std::initializer_list<std::string_view> paths,
                      std::initializer_list<std::string_view> of_rank_0 = {});

std::string required(const absl::Flag<std::string>& flag);
std::string one_of(const absl::Flag<std::string>& flag, std::initializer_list<std::string_view> allowed);
std::int64_t count(const char* name, std::int64_t value, std::int64_t least, std::int64_t most = 1 << 24);
// At least 0 and below `limit`.
double below(std::string_view name, double value, double limit = INFINITY);

// The axes that the flag names, out of those `allowed`. The first of these is always there, and takes all the ranks if
// the flag is empty.
std::vector<meshgrad::MeshAxis> mesh_axes(const absl::Flag<std::string>& flag,
                                          std::initializer_list<std::string_view> allowed);
// From auto, cpu or cuda. The first is a GPU only if every rank has one.
meshgrad::Device device(const absl::Flag<std::string>& flag);

}  // namespace cli
