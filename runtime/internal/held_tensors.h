#pragma once

#include <vector>

#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// Work that is already done. It keeps its tensors as work in flight would, so that peak memory, and a dry run's
// forecast of it, do not depend on the transport.
class HeldTensors final : public Work {
 public:
  explicit HeldTensors(std::vector<DenseTensor> tensors) : tensors_(std::move(tensors)) {}
  void wait() override {}

 private:
  std::vector<DenseTensor> tensors_;
};

inline Pending hold_until_wait(Mode mode, const DenseTensor& in, const DenseTensor& out) {
  return mode == Mode::kAsync ? std::make_unique<HeldTensors>(std::vector{in, out}) : nullptr;
}

}  // namespace meshgrad::internal
