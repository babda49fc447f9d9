#include "meshgrad/train/checkpoint/internal/saving.h"

#include <algorithm>

#include "meshgrad/runtime/internal/fail.h"
#include "meshgrad/runtime/runtime.h"
#include "meshgrad/train/checkpoint/internal/agreement.h"
#include "meshgrad/train/checkpoint/internal/files.h"
#include "meshgrad/train/checkpoint/internal/safetensors_format.h"

namespace meshgrad::internal {

Save::Save(const CheckpointFolder& folder, const TrainingState& state, Mode mode)
    : folder_(folder),
      context_(text("cannot save step ", state.step, " in ", folder.path())),
      manifest_{.step = state.step, .random = random_state(), .notes = state.notes} {
  std::string outline;
  on_every_rank("cannot save a checkpoint in " + folder.path(), [&] {
    if (state.step < 0) fail("the step must not be negative, but it is ", state.step);
    take_blocks(parts_of(state), mode);
    outline = manifest_text(manifest_);
    for (const std::string& name : names_) outline += name;  // records name tensors by position
  });
  require_same("cannot save a checkpoint in " + folder.path(), outline);
  id_ = folder.begin(state.step);
  on_every_rank(context_, [&] {
    written_ =
        std::async(mode == Mode::kBackground ? std::launch::async : std::launch::deferred, [this] { write_file(); });
  });
}

void Save::take_blocks(const std::vector<Part>& parts, Mode mode) {
  for (const Part& part : parts) {
    manifest_.tensors[part.name] = {part.dtype, part.shape};
    names_.push_back(part.name);
    if (!part.writes) continue;
    for (const auto& [box, values] : blocks_of(part)) {
      records_.push_back({names_.size() - 1, {box, world_rank()}});
      const bool snapshot = mode == Mode::kBackground && values.device() == Device::kCpu;
      values_.push_back(snapshot ? values.clone() : values.to(Device::kCpu));
    }
  }
}

// It may run on another thread, so it neither communicates nor copies a tensor's handle, whose count is not atomic.
void Save::write_file() {
  if (records_.empty()) return;
  StoredTensors layout;
  const auto stored = [&](const Record& record) -> StoredTensor& {
    return layout[piece_name(names_[record.tensor], record.piece.box)];
  };
  for (std::size_t i = 0; i < records_.size(); ++i)
    stored(records_[i]) = {std::string(stored_name(values_[i].dtype())), values_[i].shape()};
  OutputFile file(folder_.unfinished_path_of(id_) + '/' + piece_file(records_[0].piece.file), OutputFile::Mode::kFresh);
  file.write(0, lay_out_safetensors(layout));
  for (std::size_t i = 0; i < records_.size(); ++i) {
    records_[i].piece.crc32c = checksum(bytes_of(values_[i]));
    file.write(stored(records_[i]).first, bytes_of(values_[i]));
  }
  file.finish();
}

bool Save::written_everywhere() const {
  const bool written = written_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return std::ranges::count(gather_records(std::vector<int>{written}), 0) == 0;
}

void Save::publish(const std::vector<Record>& records) {
  for (const Record& record : records) manifest_.tensors[names_[record.tensor]].pieces.push_back(record.piece);
  const std::string contents = manifest_text(manifest_);
  try {
    parse_manifest(contents);
  } catch (const Error& error) {
    fail("its manifest could not be loaded: ", error.what());
  }
  const std::string unfinished = folder_.unfinished_path_of(id_);
  OutputFile file(unfinished + '/' + kManifestName, OutputFile::Mode::kFresh);
  file.write(0, contents);
  file.finish();
  sync_folder(unfinished);
  rename_durably(unfinished, folder_.path_of(id_));
  folder_.prune();
}

void Save::finish() {
  try {
    on_every_rank(context_, [&] { written_.get(); });
    const std::vector<Record> records = gather_records(records_);
    on_first_rank(context_, [&] { publish(records); });
  } catch (const Error&) {
    // On a full disk this gives the space back. A failure here must not hide the first.
    first_failure([&] {
      if (world_rank() == 0) folder_.remove_unfinished();
    });
    throw;
  }
}

}  // namespace meshgrad::internal
