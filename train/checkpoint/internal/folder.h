#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace meshgrad::internal {

struct CheckpointId {
  std::int64_t step = 0;
  // A step that is saved again gets a new folder, so that a published one is never written to.
  std::int64_t attempt = 1;

  auto operator<=>(const CheckpointId&) const = default;
};

// The names in a folder of checkpoints: which exist, which comes next, and which may go. Rank 0 alone looks at the
// disk, so that all ranks act on one listing.
class CheckpointFolder {
 public:
  CheckpointFolder(std::string path, int keep) : path_(std::move(path)), keep_(keep) {}

  const std::string& path() const { return path_; }
  std::string path_of(CheckpointId id) const;
  std::string unfinished_path_of(CheckpointId id) const;

  // The published ones, oldest first. Collective.
  std::vector<CheckpointId> list() const;
  // It is then neither pruned nor counted among those kept.
  void mark_damaged(CheckpointId id) { damaged_.insert(id); }

  // Makes an empty unfinished folder for this step. Collective.
  CheckpointId begin(std::int64_t step) const;

  // These are for rank 0. What cannot be removed is left for the next save to try.
  void remove_unfinished() const;
  void prune() const;

 private:
  std::vector<CheckpointId> scan(const std::string& suffix) const;

  std::string path_;
  int keep_;
  std::set<CheckpointId> damaged_;
};

}  // namespace meshgrad::internal
