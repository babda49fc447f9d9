// Meshes that fit any job, and comparisons of distributed tensors.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "meshgrad/meshgrad.h"

namespace meshgrad::test {

using Numbers = std::vector<double>;

// All ranks along one axis.
inline Mesh line() { return Mesh({{"x", world_size()}}); }

// All ranks on two axes, of which the first has 2 if it can.
inline Mesh grid() {
  const int rows = world_size() % 2 == 0 ? 2 : 1;
  return Mesh({{"dp", rows}, {"tp", world_size() / rows}});
}

// `count` ranks from `first` on, along one axis.
inline Mesh ranks_from(int first, int count) {
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = first + i;
  return Mesh({{"x", count}}, ranks);
}

inline Numbers values(const DistTensor& x) { return to_vector<double>(x); }

inline DistTensor tensor(const Numbers& numbers, const Shape& shape, const Mesh& mesh,
                         const Placements& placements = {}) {
  return from_vector(numbers, shape, mesh, placements);
}

inline DistTensor noise(const Shape& shape, const Mesh& mesh, const Placements& placements = {}) {
  return randn(shape, mesh, placements, {DType::kFloat64});
}

inline DistTensor leaf(const DistTensor& x) {
  DistTensor result = detach(x);
  result.set_requires_grad(true);
  return result;
}

// A Partial tensor to which this rank contributes `mine`.
inline DistTensor addends(const Numbers& mine, const Mesh& mesh, ReduceOp op = ReduceOp::kSum) {
  const Shape shape{std::ssize(mine)};
  return from_local(tensor(mine, shape, Mesh::local()), mesh, Placements(mesh.num_axes(), Partial(op)), shape);
}

template <class Body>
CommStats communication_of(const Body& body) {
  const CommStats before = comm_stats();
  body();
  return comm_stats() - before;
}

// Whether each element is within tolerance * (1 + the largest expected magnitude).
inline testing::AssertionResult close(const DistTensor& got, const DistTensor& expected, double tolerance = 1e-10) {
  if (got.shape() != expected.shape()) return testing::AssertionFailure() << got << " is not shaped like " << expected;
  const Numbers a = values(got);
  const Numbers b = values(expected);
  double largest = 0;
  for (const double value : b) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || std::abs(a[i] - b[i]) <= tolerance * (1 + largest)) continue;
    return testing::AssertionFailure() << "element " << i << " of " << got << " is " << a[i] << ", not " << b[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace meshgrad::test
