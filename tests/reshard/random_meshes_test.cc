// A seeded sample of pairs of meshes, which may be disjoint, overlapping or nested, and of layouts on them.
#include <algorithm>
#include <numeric>
#include <random>

#include "support/dist_tensors.h"

namespace meshgrad::test {
namespace {

class Lots {
 public:
  explicit Lots(unsigned seed) : random_(seed) {}

  int below(int bound) { return static_cast<int>(random_() % bound); }

  Mesh mesh() {
    std::vector<MeshAxis> axes(1 + below(3));
    int size = 1;
    for (int i = 0; i < std::ssize(axes); ++i) {
      axes[i] = {std::to_string(i), 1 + below(std::min(4, world_size() / size))};
      size *= axes[i].size;
    }
    std::vector<int> ranks(world_size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::shuffle(ranks, random_);
    ranks.resize(size);
    return {axes, ranks};
  }

  Placements placements(const Mesh& mesh, int ndim) {
    Placements result(mesh.num_axes());
    for (Placement& placement : result) {
      const int lot = below(ndim + 2);
      if (lot <= ndim) placement = lot < ndim ? Placement(Shard(lot)) : Partial();
    }
    return result;
  }

 private:
  std::mt19937 random_;
};

TEST(RandomMeshes, KeepValuesAndGiveGradientsTheirInputsLayout) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    Lots lots(seed);
    const Mesh from = lots.mesh();
    const Mesh to = lots.mesh();
    for (int round = 0; round < 4; ++round) {
      Shape shape;
      for (int dims = lots.below(4); dims > 0; --dims) shape.push_back(1 + lots.below(7));
      const auto placed_on = [&](const Mesh& mesh) { return noise(shape, mesh, lots.placements(mesh, shape.ndim())); };
      const DistTensor x = leaf(placed_on(from));
      const DistTensor cotangent = placed_on(to);
      const Placements wanted = lots.placements(to, shape.ndim());
      const DistTensor y = reshard(x, to, wanted);
      backward(y, cotangent);

      Placements of_gradient = x.placements();
      std::ranges::replace_if(of_gradient, &Placement::is_partial, Replicate());
      EXPECT_EQ(y.dist_attr(), (DistAttr{to, wanted})) << "seed " << seed;
      EXPECT_EQ(grad(x).dist_attr(), (DistAttr{from, of_gradient})) << "seed " << seed;
      EXPECT_TRUE(close(y, x)) << "seed " << seed << ", from " << x;
      EXPECT_TRUE(close(grad(x), cotangent)) << "seed " << seed << ", from " << y;
    }
  }
}

}  // namespace
}  // namespace meshgrad::test
