#pragma once

namespace meshgrad::internal {

// This rank's place among the job's ranks on the same host.
struct HostPosition {
  int index = 0;
  int ranks = 1;
  int first_rank = 0;  // the lowest world rank on the host, which therefore names it
};

const HostPosition& host_position();

}  // namespace meshgrad::internal
