// Replays a file of cases through the public API: mpirun -np 4 replay_cases FILE --mesh=2x2
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/flags/usage.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <iostream>
#include <regex>

#include "meshgrad/runtime/device.h"
#include "meshgrad/runtime/error.h"
#include "meshgrad/runtime/runtime.h"
#include "replay/replay.h"

ABSL_FLAG(std::string, mesh, "", "The size of each axis, as in 2x2. By default all ranks lie along one");
ABSL_FLAG(std::string, device, "cpu", "cpu or cuda");
ABSL_FLAG(std::string, filter, "", "Only the cases whose names hold a match of this regular expression");

namespace {

namespace mg = meshgrad;

constexpr const char* kUsage = "replay_cases FILE [--mesh=2x2] [--device=cpu|cuda] [--filter=REGEX]";

std::vector<int> parse_sizes(const std::string& text) {
  if (text.empty()) return {mg::world_size()};
  std::vector<int> sizes;
  for (const std::string_view size : absl::StrSplit(text, 'x')) {
    if (!absl::SimpleAtoi(size, &sizes.emplace_back()) || sizes.back() < 1) {
      throw mg::Error("--mesh=" + text + " must be positive sizes joined by x, as in 2x2");
    }
  }
  return sizes;
}

mg::Mesh mesh_of(const std::vector<int>& sizes) {
  std::vector<mg::MeshAxis> axes;
  axes.reserve(sizes.size());
  for (const int size : sizes) axes.push_back({"axis" + std::to_string(axes.size()), size});
  return mg::Mesh(axes);
}

mg::Device parse_device(const std::string& name) {
  if (name != "cpu" && name != "cuda") throw mg::Error("--device=" + name + " must be cpu or cuda");
  if (name == "cuda" && !mg::cuda_is_available()) throw mg::Error("--device=cuda: there is no CUDA device");
  return name == "cuda" ? mg::Device::kCuda : mg::Device::kCpu;
}

std::regex parse_filter(const std::string& text) {
  try {
    return std::regex(text);
  } catch (const std::regex_error& error) {
    throw mg::Error("--filter=" + text + " is not a regular expression: " + error.what());
  }
}

}  // namespace

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(kUsage);
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  const mg::Runtime runtime(argc, argv);
  if (arguments.size() != 2) throw mg::Error(std::string("usage: ") + kUsage);
  const std::vector<int> sizes = parse_sizes(absl::GetFlag(FLAGS_mesh));
  const mg::Mesh mesh = mesh_of(sizes);
  const mg::DefaultDevice device(parse_device(absl::GetFlag(FLAGS_device)));
  const std::regex filter = parse_filter(absl::GetFlag(FLAGS_filter));

  int passed = 0;
  int failed = 0;
  int skipped = 0;
  for (const mg::replay::Case& test : mg::replay::read_cases(arguments[1])) {
    if (!std::regex_search(test.name, filter)) continue;
    if (!test.mesh.empty() && test.mesh != sizes) {
      ++skipped;
      continue;
    }
    const std::string fault = mg::replay::replay_case(test, mesh);
    ++(fault.empty() ? passed : failed);
    if (!fault.empty() && runtime.rank() == 0)
      std::cout << "FAILED " << test.name << ": " << fault << '\n' << std::flush;
  }
  if (runtime.rank() != 0) return 0;  // a failure here would have mpirun stop rank 0 before it prints
  std::cout << passed << " passed, " << failed << " failed, " << skipped << " skipped\n" << std::flush;
  return failed == 0 ? 0 : 1;
}
