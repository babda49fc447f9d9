// Checkpoints of global tensors by name, which load on any mesh. docs/checkpoints.md gives the guarantees and the
// format.
#pragma once

#include <map>

#include "meshgrad/train/optim/optimizer.h"

namespace meshgrad {

// What a checkpoint holds, besides the random state. It is the same on every rank.
struct TrainingState {
  // In any layout but Partial. Loading overwrites them in place.
  NamedTensors tensors;
  // Their parameters are included, whether or not they are listed above.
  std::vector<optim::Optimizer*> optimizers;
  std::int64_t step = 0;
  // UTF-8 text of the caller's own, such as the position in the data.
  std::map<std::string, std::string> notes;
};

struct CheckpointOptions {
  // How many remain after a save.
  int keep = 3;
};

// The checkpoints of one job, in a folder that all its ranks see. Every rank makes every call, and an error on one is
// thrown on all. Each rank writes and reads only its own parts.
class Checkpoints {
 public:
  // Touches no file: the first save makes the folder.
  explicit Checkpoints(const std::string& folder, const CheckpointOptions& options = {});
  Checkpoints(Checkpoints&&) noexcept;
  Checkpoints& operator=(Checkpoints&&) noexcept;
  // A background save that has not been published is lost, so call `wait` first.
  ~Checkpoints();

  // The steps of the published checkpoints, whole or damaged, oldest first.
  std::vector<std::int64_t> steps() const;

  // Returns when the checkpoint is on disk and published. If it fails, earlier ones are intact.
  void save(const TrainingState& state);

  // Waits for any earlier save, copies the state to host memory, and writes it on another thread. It is published, or
  // its error is thrown, by a later `poll`, `wait`, save or load.
  void save_in_background(const TrainingState& state);
  // Publishes the background save if every rank has written its part. Returns whether none is left in flight.
  bool poll();
  void wait();

  // Loads the newest whole checkpoint, and the random state; false if none was ever published. A damaged one is
  // reported on standard error, left in place and passed over. It is an error if all are damaged, or if names, shapes
  // or dtypes differ from the state's; nothing has then been changed.
  bool load(TrainingState& state);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace meshgrad
