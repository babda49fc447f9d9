#pragma once

#include "meshgrad/autograd/internal/node.h"
#include "meshgrad/runtime/internal/transport.h"

namespace meshgrad::internal {

struct BucketSettings {
  std::int64_t bytes;  // MESHGRAD_BUCKET_MB
  bool overlap;        // unless MESHGRAD_NO_OVERLAP is 1
};

BucketSettings& bucket_settings();

// Sums the leaves' pending gradients over ranks, many to one all-reduce, while backward goes on. What goes in which
// bucket depends only on the order of arrival and on global shapes.
class GradientBuckets {
 public:
  // `grad` has the leaf's layout, but for a pending sum along some axes.
  void add(Leaf& leaf, DistTensor grad);
  void progress();
  // Reduces what is left, and gives every leaf its gradient.
  void finish();

 private:
  struct Member {
    Leaf* leaf;
    DistTensor grad;
  };
  struct Bucket {
    SpecRef kind;  // a scalar with the members' dtype, device, mesh and Partial axes
    std::vector<Member> members;
    std::int64_t bytes = 0;
    Pending pending;
  };

  void launch(Bucket bucket);

  std::vector<Bucket> open_;
  std::vector<Bucket> launched_;
};

}  // namespace meshgrad::internal
