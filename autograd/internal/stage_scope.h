#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad::internal {

// While a pipeline runs one chunk, other stages' ranks are busy elsewhere and cannot join a reshard between meshes.
class StageScope {
 public:
  virtual ~StageScope() = default;
  // Stands in for such a reshard.
  virtual DistTensor fetch(const DistTensor& x, const Spec& to) = 0;
};

}  // namespace meshgrad::internal
