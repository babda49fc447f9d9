#include "models/fixture.h"

#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>

namespace meshgrad::test {

using nlohmann::json;

Outcome run(int ranks, const std::vector<std::string>& command) {
  const auto quote = [](const std::string& word) { return " '" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + '\''; };
  const Scratch scratch;
  std::string line = "timeout --foreground 120" + (ranks > 1 ? " mpirun -np " + std::to_string(ranks) : "");
  for (const std::string& word : command) line += quote(word);
  line += " >" + quote(scratch.path("out")) + " 2>" + quote(scratch.path("err"));
  const int status = std::system(line.c_str());
  return {WEXITSTATUS(status), read_file(scratch.path("out")), read_file(scratch.path("err"))};
}

void expect_refusal(int ranks, const std::vector<std::string>& command, const std::string& words) {
  const Outcome outcome = run(ranks, command);
  SCOPED_TRACE(command.front() + ' ' + command.back() + " said: " + outcome.err);
  EXPECT_EQ(outcome.status, 1);
  ASSERT_NE(outcome.err.find(words), std::string::npos) << words;
  EXPECT_EQ(outcome.err.find(words), outcome.err.rfind(words)) << "it is said more than once";
}

ModelFolder::ModelFolder(const std::string& name) {
  std::filesystem::copy(std::filesystem::path(std::getenv("MESHGRAD_TEST_DATA")) / name, folder());
}

void ModelFolder::replace(const std::string& file, const std::string& from, const std::string& to) const {
  std::string bytes = read_file(path(file));
  ASSERT_GT(absl::StrReplaceAll({{from, to}}, &bytes), 0) << from;
  write(file, bytes);
}

std::vector<std::string> ModelFolder::expected_strings(const std::string& key) const {
  const json value = json::parse(read_file(path("expected.json"))).at(key);
  return value.is_array() ? value : json::array({value});
}

std::vector<std::vector<double>> ModelFolder::expected_rows(const std::string& key) const {
  json value = json::parse(read_file(path("expected.json"))).at(key);
  while (!value.is_array() || !value[0].is_array()) value = json::array({value});
  return value;
}

std::vector<std::vector<double>> parse_rows(const std::string& lines) {
  std::vector<std::vector<double>> rows;
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) rows.push_back(json::parse(line));
  return rows;
}

}  // namespace meshgrad::test
