// Finds the fastest way to lay out a training step that fits in memory, from forecasts alone.
#pragma once

#include <climits>
#include <iosfwd>

#include "meshgrad/runtime/runtime.h"
#include "meshgrad/train/pipeline/pipeline.h"
#include "meshgrad/train/planning/forecast.h"

namespace meshgrad::planning {

// One way to lay out a step.
struct Candidate {
  std::vector<MeshAxis> mesh;  // has every axis of the search, some perhaps of size 1
  int zero = 0;                // 1 shards the optimizer's state, and 3 the parameters too
  bool sequence_parallel = false;
  bool recompute = false;
  pipeline::PipelineOptions pipeline = {};  // the schedule, chunks and micro-batches
};

// Each list has the values that may be tried, the plainest first. So a setting that your program does not have is left
// as it is here, and one that you have decided is a list of one.
struct SearchOptions {
  int ranks = world_size();
  // The most that any rank's tensors may take. 0 stands for the machine's memory.
  std::int64_t memory_limit = 0;
  // In the mesh's order, each with its largest size. The search takes "pp" to hold the stages, "dp" and "ep" to split
  // the rows, these two and "cp" to be what ZeRO shards over, and "tp" to be what sequence parallelism needs.
  std::vector<MeshAxis> axes = {{"dp", INT_MAX}};
  std::int64_t batch = 1;  // rows in a step, which bound the micro-batches
  int layers = 1;          // which bound the stages and their chunks
  std::vector<int> zero = {0};
  std::vector<bool> sequence_parallel = {false};
  std::vector<bool> recompute = {false};
  std::vector<pipeline::ScheduleKind> schedules = {pipeline::ScheduleKind::k1F1B};
  std::vector<int> chunks = {1};        // kZbV needs 2 among them
  std::vector<int> microbatches = {1};  // if it is empty, the counts that suit each mesh
};

// The forecast's peak, with 2% of room for kernels' scratch, or 25% if the mesh splits experts over an axis "ep", since
// data loads them unevenly.
std::int64_t needed_bytes(const Forecast& forecast, const std::vector<MeshAxis>& mesh);

struct Trial {
  Candidate candidate;
  Forecast forecast;              // empty, if the program refused the candidate with an Error
  std::int64_t needed_bytes = 0;  // as the function of that name gives them
  std::string why_it_lost;        // empty for the winner
};

struct SearchResult {
  std::vector<Trial> best;     // up to five that fit, the fastest first
  std::vector<Trial> obvious;  // others that a person would try: plain data parallelism, and each axis by itself
  int tried = 0;
  std::int64_t memory_limit = 0;  // 0 if there was none
  // If none fits: the one that needs the least memory, and a larger count of ranks on which one does, if one was found.
  std::optional<Trial> smallest;
  std::optional<int> enough_ranks;

  // The fastest that fits. If none does it throws an Error that says by how much, and what would.
  const Candidate& choice() const;
};

// Makes the mesh, the model and its optimizer as the candidate says, and returns their step. It is called inside a
// DryRun, many times. It may throw an Error for a candidate that it cannot run.
using BuildStep = std::function<Step(const Candidate& candidate)>;

// It tries every candidate if there are few, and otherwise improves the usual ones a change at a time. The same
// question gets the same answer. Not collective: it sends nothing.
SearchResult search(const Machine& machine, const SearchOptions& options, const BuildStep& build);

// Rank 0 searches, and writes the result to any `report`. Every rank gets its choice, or its error. Collective over the
// job, and only rank 0's arguments count.
Candidate choose(const Machine& machine, const SearchOptions& options, const BuildStep& build,
                 std::ostream* report = nullptr);

// Prints what is not plain, as in "pp:2,dp:4 zero=1 microbatches=8 pipeline=zb_v".
std::ostream& operator<<(std::ostream& out, const Candidate& candidate);
// A table for people.
std::ostream& operator<<(std::ostream& out, const SearchResult& result);

}  // namespace meshgrad::planning
