// Seeded random programs in random layouts, against the same programs on one rank.
#include <random>

#include "support/dist_tensors.h"

namespace meshgrad::test {
namespace {

using List = std::vector<DistTensor>;
using Operation = DistTensor (*)(const DistTensor& a, const DistTensor& b, int dim);

// Each takes and gives square matrices, and keeps their values near 1.
constexpr Operation kOperations[] = {
    [](const DistTensor& a, const DistTensor& b, int) { return a + b; },
    [](const DistTensor& a, const DistTensor& b, int) { return 1 - a * 0.5 - b; },
    [](const DistTensor& a, const DistTensor& b, int) { return a * tanh(b); },
    [](const DistTensor& a, const DistTensor& b, int) { return a / (b * b + 1); },
    [](const DistTensor& a, const DistTensor& b, int) { return matmul(a, b) / 4; },
    [](const DistTensor& a, const DistTensor& b, int dim) { return linear(a, b, mean(b, dim)) / 4; },
    [](const DistTensor& a, const DistTensor&, int) { return transpose(a, 0, 1); },
    [](const DistTensor& a, const DistTensor& b, int dim) { return sum(a, dim, true) / 4 + b; },
    [](const DistTensor& a, const DistTensor& b, int dim) { return a - amax(b, dim); },
    [](const DistTensor& a, const DistTensor& b, int dim) { return a * expand(mean(b, dim, true), a.shape()); },
    [](const DistTensor& a, const DistTensor& b, int dim) { return a - logsumexp(b, dim, true); },
    [](const DistTensor& a, const DistTensor&, int dim) { return softmax(a, dim); },
    [](const DistTensor& a, const DistTensor&, int dim) { return cumsum(a, dim) / 2; },
    [](const DistTensor& a, const DistTensor&, int) { return gelu(a); },
    [](const DistTensor& a, const DistTensor&, int) { return dropout(a, 0.25); },
    [](const DistTensor& a, const DistTensor& b, int) { return tril(a) + triu(b, 1); },
    [](const DistTensor& a, const DistTensor& b, int) { return where(rand(a.shape(), a.mesh()) < 0.5, a, b); },
    [](const DistTensor& a, const DistTensor& b, int dim) {
      return layer_norm(a, mean(b, dim), select(b, dim, 0), 0.1);
    },
    [](const DistTensor& a, const DistTensor& b, int dim) { return slice(concat({a, b}, dim), dim, 1, INT64_MAX, 2); },
    [](const DistTensor& a, const DistTensor& b, int dim) { return mean(stack({a, b}, dim), dim); },
    [](const DistTensor& a, const DistTensor& b, int) { return reshape(flatten(a) + flatten(b), a.shape()); },
    [](const DistTensor& a, const DistTensor&, int) {
      return embedding(randint(0, a.size(0), {a.size(0)}, a.mesh()), a);
    },
    [](const DistTensor& a, const DistTensor& b, int) {
      return b * cross_entropy(a, randint(0, a.size(0), {a.size(0)}, a.mesh())) / 2;
    },
    [](const DistTensor& a, const DistTensor& b, int) { return recompute([=] { return sin(matmul(a, b)); }); },
};

// The ops depend only on the seed, and the layouts are drawn apart from them.
class Program {
 public:
  Program(int seed, const Mesh& mesh, const Mesh& other)
      : ops_(seed), layouts_(seed + 1000), mesh_(mesh), other_(other) {
    manual_seed(seed);
  }

  // The output, the gradients, and the gradients of their squares.
  List run() {
    const std::int64_t size = 2 + static_cast<std::int64_t>(ops_() % 6);
    List leaves;
    for (int i = 0; i < 3; ++i) leaves.push_back(leaf(noise({size, size}, mesh_, any_layout(mesh_))));
    List pool = leaves;
    for (int i = 0; i < 10; ++i) pool.push_back(next(pool));
    const DistTensor loss = sum(pool.back() * noise({size, size}, mesh_));
    DistTensor squares = loss * 0;
    for (const DistTensor& g : gradients({loss}, leaves, {}, {.create_graph = true})) squares = squares + sum(g * g);
    List results = gradients({squares}, leaves, {}, {.retain_graph = true});
    backward(loss);
    for (const DistTensor& x : leaves) results.push_back(grad(x).defined() ? grad(x) : zeros_like(x));
    for (std::size_t i = 0; i < results.size(); ++i) {
      EXPECT_EQ(results[i].dist_attr(), zeros_like(leaves[i % 3]).dist_attr());
    }
    results.push_back(pool.back());
    return results;
  }

 private:
  Placements any_layout(const Mesh& mesh) {
    Placements placements;
    for (int axis = 0; axis < mesh.num_axes(); ++axis) {
      placements.push_back(Placements{Replicate(), Shard(0), Shard(1), Partial()}[layouts_() % 4]);
    }
    return placements;
  }

  DistTensor next(const List& pool) {
    const Operation operation = kOperations[ops_() % std::size(kOperations)];
    const DistTensor& recent = pool[pool.size() - 1 - ops_() % 2];
    const DistTensor& any = pool[ops_() % pool.size()];
    const int dim = static_cast<int>(ops_() % 2);
    const KeepPartial keep(layouts_() % 2 == 0);
    const auto lot = layouts_() % 8;
    if (lot > 2) return operation(recent, any, dim);
    const Mesh& host = lot == 0 ? other_ : mesh_;
    const DistTensor a = reshard(recent, host, any_layout(host));
    const DistTensor b = reshard(any, host, any_layout(host));
    return reshard(operation(a, b, dim), mesh_, any_layout(mesh_));
  }

  std::mt19937 ops_;
  std::mt19937 layouts_;
  Mesh mesh_;
  Mesh other_;
};

void check_programs(const Mesh& mesh, int first_seed, int count) {
  const Mesh other = ranks_from(world_size() / 3, world_size() - world_size() / 3);
  for (int seed = first_seed; seed < first_seed + count; ++seed) {
    const List expected = Program(seed, Mesh::local(), Mesh::local()).run();
    const List got = Program(seed, mesh, other).run();
    for (std::size_t i = 0; i < got.size(); ++i) {
      EXPECT_TRUE(close(got[i], expected[i], 1e-9)) << "result " << i << " of seed " << seed;
    }
  }
}

TEST(RandomPrograms, OnOneAxis) { check_programs(line(), 0, 100); }

TEST(RandomPrograms, OnTwoAxes) { check_programs(grid(), 100, 100); }

TEST(RandomPrograms, OnThreeAxes) {
  const int first = world_size() % 2 == 0 ? 2 : 1;
  const int second = world_size() % 8 == 0 ? 2 : 1;
  check_programs(Mesh({{"a", first}, {"b", second}, {"c", world_size() / first / second}}), 200, 50);
}

}  // namespace
}  // namespace meshgrad::test
