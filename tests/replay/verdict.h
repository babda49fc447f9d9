#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "replay/case.h"

namespace meshgrad::replay {

// Collects what is wrong with one case. Each rank judges its own shards, so that the ranks need meet only once.
class Verdict {
 public:
  explicit Verdict(const Mesh& mesh) : mesh_(mesh) {}

  // Names the run that the following checks are about.
  void begin(std::string run) { runs_.push_back(std::move(run)); }
  // Only the first fault is kept.
  void fail(const std::string& fault);
  // Collective if `got` is Partial. The error may be tolerance * (1 + the largest expected magnitude).
  void compare(const char* kind, const DistTensor& got, const Value& expected, DType precision);

  // The first fault on any rank, or replicas that differ; empty if the case passes. Collective.
  std::string conclude() const;

 private:
  struct Shard {
    std::size_t run;
    const char* kind;
    const Value* expected;
  };

  std::string disagreement() const;

  Mesh mesh_;
  std::string fault_;
  std::vector<std::string> runs_;
  std::vector<Shard> shards_;
  std::vector<std::int64_t> digests_;  // of each shard's box and of its values
};

}  // namespace meshgrad::replay
