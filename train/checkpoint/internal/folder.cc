#include "meshgrad/train/checkpoint/internal/folder.h"

#include <algorithm>
#include <charconv>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/train/checkpoint/internal/agreement.h"
#include "meshgrad/train/checkpoint/internal/files.h"
#include "meshgrad/train/checkpoint/internal/manifest.h"

namespace meshgrad::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kStepDigits = 8;

std::string name_of(CheckpointId id) {
  std::string step = std::to_string(id.step);
  if (step.size() < kStepDigits) step.insert(0, kStepDigits - step.size(), '0');
  return "step-" + step + (id.attempt > 1 ? '-' + std::to_string(id.attempt) : "");
}

// The number after a name's nth dash. Callers check a name by making it again from its numbers.
std::int64_t number_after_dash(const std::string& name, int nth, std::int64_t otherwise) {
  std::size_t start = 0;
  for (int i = 0; i < nth; ++i) {
    const std::size_t dash = name.find('-', start);
    if (dash == std::string::npos) return otherwise;
    start = dash + 1;
  }
  std::from_chars(name.data() + start, name.data() + name.size(), otherwise);
  return otherwise;
}

bool is_checkpoint_file(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  std::error_code ignored;
  return fs::is_regular_file(entry.symlink_status(ignored)) &&
         (name == kManifestName || name == piece_file(number_after_dash(name, 1, 0)));
}

// Whether it is a real folder with only the files that a save writes. Anything else may be someone's own.
bool is_removable(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(fs::symlink_status(folder, error))) return false;
  const fs::directory_iterator entries(folder, error);
  return !error && std::all_of(begin(entries), end(entries), is_checkpoint_file);
}

}  // namespace

std::string CheckpointFolder::path_of(CheckpointId id) const { return fs::path(path_) / name_of(id); }

std::string CheckpointFolder::unfinished_path_of(CheckpointId id) const { return path_of(id) + kUnfinishedSuffix; }

std::vector<CheckpointId> CheckpointFolder::scan(const std::string& suffix) const {
  std::vector<CheckpointId> ids;
  std::error_code error;
  const fs::directory_iterator entries(path_, error);
  if (error && error != std::errc::no_such_file_or_directory) fail(error.message());
  for (const fs::directory_entry& entry : entries) {
    const std::string name = entry.path().filename();
    const CheckpointId id{number_after_dash(name, 1, 0), number_after_dash(name, 2, 1)};
    if (id.step >= 0 && name == name_of(id) + suffix) ids.push_back(id);
  }
  std::ranges::sort(ids);
  return ids;
}

std::vector<CheckpointId> CheckpointFolder::list() const {
  std::vector<CheckpointId> ids;
  on_first_rank("cannot list the checkpoints in " + path_, [&] { ids = scan(""); });
  return gather_records(ids);
}

CheckpointId CheckpointFolder::begin(std::int64_t step) const {
  std::vector<CheckpointId> chosen;
  on_first_rank(text("cannot save step ", step, " in ", path_), [&] {
    make_folders(path_);
    remove_unfinished();
    CheckpointId id{step};
    for (const CheckpointId other : scan("")) {
      if (other.step == step) id.attempt = other.attempt + 1;
      if (other.step > step && !damaged_.contains(other))
        fail("it holds the later ", name_of(other), ", which would be loaded instead; use another folder");
    }
    while (fs::exists(fs::symlink_status(unfinished_path_of(id)))) ++id.attempt;
    make_folders(unfinished_path_of(id));
    chosen.push_back(id);
  });
  return gather_records(chosen).front();
}

void CheckpointFolder::remove_unfinished() const {
  for (const CheckpointId id : scan(kUnfinishedSuffix)) {
    if (std::error_code ignored; is_removable(unfinished_path_of(id))) fs::remove_all(unfinished_path_of(id), ignored);
  }
}

void CheckpointFolder::prune() const {
  std::vector<CheckpointId> ids = scan("");
  std::erase_if(ids, [&](CheckpointId id) { return damaged_.contains(id); });
  for (std::int64_t i = 0; i < std::ssize(ids) - keep_; ++i) {
    const fs::path old = path_of(ids[i]);
    std::error_code ignored;
    // Renamed first, so that a crash never leaves half a checkpoint under a published name.
    if (is_removable(old) && fs::exists(old / kManifestName, ignored))
      fs::rename(old, unfinished_path_of(ids[i]), ignored);
  }
  sync_folder(path_);
  remove_unfinished();
}

}  // namespace meshgrad::internal
