// This suite runs on four ranks. Its expected results come from the same code on Mesh::local().
#pragma once

#include <meshgrad/meshgrad.h>

#include <cmath>

#include "support/errors.h"

namespace meshgrad::test {

inline Mesh square() { return Mesh({{"dp", 2}, {"tp", 2}}); }
inline Mesh pair(int first) { return Mesh({{"dp", 2}}, {first, first + 1}); }

inline DistTensor trainable(DistTensor x) {
  x.set_requires_grad(true);
  return x;
}

inline void expect_close(const DistTensor& actual, const DistTensor& expected, double tolerance = 1e-5) {
  const std::vector<double> got = to_vector<double>(actual);
  const std::vector<double> wanted = to_vector<double>(expected);
  ASSERT_EQ(actual.shape(), expected.shape());
  for (std::size_t i = 0; i < got.size(); ++i)
    ASSERT_NEAR(got[i], wanted[i], tolerance * (1 + std::abs(wanted[i]))) << "at " << i;
}

template <class Body>
CommStats traffic_of(const Body& body) {
  const CommStats before = comm_stats();
  body();
  return comm_stats() - before;
}

}  // namespace meshgrad::test
