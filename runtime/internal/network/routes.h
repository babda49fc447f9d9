// The ways that data takes through a group, chosen so that it enters or leaves each host once.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "meshgrad/runtime/internal/small_vector.h"

namespace meshgrad::internal {

// One member's place in a tree that holds the whole group. Sums flow towards the root, and results away from it.
struct Route {
  struct Child {
    int member;
    bool is_leaf;
  };

  bool is_root() const { return parent < 0; }

  int parent = -1;
  SmallVector<Child, 4> children;  // in the group's order
};

// Which members of a group share a host.
class HostMap {
 public:
  // `labels` has a number for each member, equal for those on one host.
  explicit HostMap(std::span<const int> labels);

  int hosts() const { return static_cast<int>(members_.size()); }
  bool share_host(int a, int b) const { return host_of_[a] == host_of_[b]; }

  // Each host has one delegate in the tree, which is the parent of the host's other members. The root is its own host's
  // delegate, and different roots have different delegates, so that a host's members share the work. A delegate has up
  // to `fan_out` other hosts' delegates below it: hosts() makes a star, and 1 a chain.
  //
  // With hosts {0,1} and {2,3}, root 1 has the children 0 and 2, and 2 has the child 3.
  Route route(int member, int root, int fan_out) const;

  // Goes round the hosts, and on each visit takes the host's next member.
  int take_turns(std::int64_t turn) const;

  // The largest total that one host has of `counts`, which has a number for each member.
  std::int64_t largest_share(std::span<const std::int64_t> counts) const;

 private:
  // Counted from the root's host.
  int position_of(int host, int root) const;
  int delegate(int host, int root) const;

  std::vector<std::vector<int>> members_;  // by host
  std::vector<int> host_of_;
  std::vector<int> place_on_host_;
};

}  // namespace meshgrad::internal
