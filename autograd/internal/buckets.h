#pragma once

#include "meshgrad/autograd/internal/leaf.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

struct BucketSettings {
  std::int64_t bytes;  // MESHGRAD_BUCKET_MB
  bool overlap;        // unless MESHGRAD_NO_OVERLAP is 1
};

BucketSettings& bucket_settings();

// Sums the leaves' pending gradients over ranks, many to one collective, while backward goes on. What goes in which
// bucket depends only on the order of arrival and on global shapes.
class GradientBuckets {
 public:
  // Gives the leaf a gradient of any layout: at once, or by the end of `finish`.
  void add(Leaf& leaf, DistTensor grad);
  void progress();
  // Reduces what is left, and gives every leaf its gradient.
  void finish();

 private:
  struct Member {
    Leaf* leaf;
    DistTensor grad;
    SpecRef reduced;
  };
  struct Bucket {
    SpecRef kind;   // a scalar with the members' dtype, device and mesh, which is Partial along the axes to reduce
    bool scatters;  // along its one axis, which shards the members' leaves
    std::vector<Member> members;
    std::int64_t bytes = 0;
    Pending pending;
  };

  void enqueue(Member member, AxisSet axes, bool scatters);
  void launch(Bucket bucket);
  static void start_all_reduce(Bucket& bucket);
  static void start_reduce_scatter(Bucket& bucket);
  void land();

  std::vector<Bucket> open_;
  std::vector<Bucket> launched_;
};

}  // namespace meshgrad::internal
