#pragma once

#include "meshgrad/dist_tensor/internal/specs.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

// A move between two layouts, on one mesh or two, in which each rank receives just the boxes that it lacks, point to
// point. It reduces nothing: any Partial axis is Partial in both.
class Exchange {
 public:
  // Starts this rank's sends and receives.
  Exchange(const Spec& from, const Spec& to, const DenseTensor& shard, Mode mode);

  const SpecRef& to() const { return to_; }
  // Waits, and returns this rank's new shard.
  DenseTensor finish();

 private:
  SpecRef to_;
  DenseTensor result_;
  std::vector<Transfer> receives_;
  std::vector<Box> parts_;
  Pending pending_;
};

}  // namespace meshgrad::internal
