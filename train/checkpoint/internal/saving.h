#pragma once

#include <future>

#include "meshgrad/train/checkpoint/internal/folder.h"
#include "meshgrad/train/checkpoint/internal/manifest.h"
#include "meshgrad/train/checkpoint/internal/parts.h"

namespace meshgrad::internal {

// One checkpoint on its way to disk. All but the destructor are collective.
class Save {
 public:
  enum class Mode : std::uint8_t { kForeground, kBackground };

  Save(const CheckpointFolder& folder, const TrainingState& state, Mode mode);
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;

  // Of a background save: whether `finish` would not have to wait for any rank's file.
  bool written_everywhere() const;

  // Agrees that every file is on disk, publishes the checkpoint, and only then prunes older ones.
  void finish();

 private:
  // A block that this rank writes, as it is told to rank 0.
  struct Record {
    std::size_t tensor;
    Manifest::Piece piece;
  };

  void take_blocks(const std::vector<Part>& parts, Mode mode);
  void write_file();
  void publish(const std::vector<Record>& records);

  const CheckpointFolder& folder_;
  std::string context_;
  CheckpointId id_;
  Manifest manifest_;
  std::vector<std::string> names_;
  std::vector<Record> records_;
  std::vector<DenseTensor> values_;  // of each record
  std::future<void> written_;        // last, so that the thread ends before what it reads is destroyed
};

}  // namespace meshgrad::internal
