// Runs the programs as a user would, on small models whose expected results come from `transformers`.
#pragma once

#include <string>
#include <vector>

#include "support/scratch.h"

namespace meshgrad::test {

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

// The program and mpirun are found on PATH.
Outcome run(int ranks, const std::vector<std::string>& command);
// Expects status 1, and `words` once on standard error.
void expect_refusal(int ranks, const std::vector<std::string>& command, const std::string& words);

// A copy of a folder of tests/data, to change at will.
class ModelFolder : public Scratch {
 public:
  explicit ModelFolder(const std::string& name);

  std::string flag() const { return "--model=" + folder(); }
  // Replaces each `from` in the file, which must have one.
  void replace(const std::string& file, const std::string& from, const std::string& to) const;

  // From its expected.json. A lone string or number is a list of one, and a flat list of numbers is one row.
  std::vector<std::string> expected_strings(const std::string& key) const;
  std::vector<std::vector<double>> expected_rows(const std::string& key) const;
};

// One JSON array on each line.
std::vector<std::vector<double>> parse_rows(const std::string& lines);

}  // namespace meshgrad::test
