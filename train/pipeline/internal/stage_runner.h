#pragma once

#include "meshgrad/train/pipeline/internal/rehearsal.h"

namespace meshgrad::internal {

// Runs this rank's stage of a schedule. Returns each micro-batch's results from the last chunk, off the tape.
std::vector<pipeline::Tensors> run_stages(const PipelineJob& job, const pipeline::Schedule& schedule);

}  // namespace meshgrad::internal
