// Every pair of layouts, with uneven and empty shards. Each rank checks its own shard against values worked out here.
#include <unistd.h>

#include <algorithm>
#include <random>

#include "meshgrad/runtime/internal/fail.h"
#include "support/dist_tensors.h"

namespace meshgrad::test {
namespace {

constexpr DType kDTypes[] = {DType::kBool,    DType::kUInt8,    DType::kInt32,   DType::kInt64,
                             DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr ReduceOp kOps[] = {ReduceOp::kSum, ReduceOp::kMax, ReduceOp::kMin};

Mesh first_ranks(const std::vector<int>& sizes) {
  std::vector<MeshAxis> axes;
  int count = 1;
  for (const int size : sizes) {
    axes.push_back({std::string(1, static_cast<char>('a' + axes.size())), size});
    count *= size;
  }
  return {axes, ranks_from(0, count).ranks()};
}

std::vector<Placements> layouts_of(const Mesh& mesh, int ndim) {
  std::vector<Placements> layouts{{}};
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    std::vector<Placements> longer;
    for (const Placements& start : layouts) {
      for (int dim = -1; dim <= ndim; ++dim) {
        longer.push_back(start);
        longer.back().push_back(dim < 0 ? Replicate() : (dim < ndim ? Placement(Shard(dim)) : Partial()));
      }
    }
    layouts = std::move(longer);
  }
  return layouts;
}

Placements with_partial_as(Placements placements, Placement replacement) {
  std::ranges::replace_if(placements, &Placement::is_partial, replacement);
  return placements;
}

struct Source {
  DistTensor tensor;
  Numbers whole;
};

// Addends are small enough for their sum to be exact in every dtype.
Source make_source(const Shape& shape, DType dtype, const Mesh& mesh, const Placements& placements,
                   std::mt19937& random) {
  ReduceOp op = ReduceOp::kSum;
  int mine = 0;
  int count = 1;
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    if (!placements[axis].is_partial()) continue;
    op = placements[axis].op();
    mine = mine * mesh.axes()[axis].size + (mesh.contains_this_rank() ? mesh.coordinate()[axis] : 0);
    count *= mesh.axes()[axis].size;
  }
  if (dtype == DType::kBool && op == ReduceOp::kSum) op = ReduceOp::kMax;
  Numbers own(shape.numel());
  Numbers whole(shape.numel());
  for (std::size_t i = 0; i < own.size(); ++i) {
    for (int k = 0; k < count; ++k) {
      double addend = static_cast<double>(random() % 31) - (dtype == DType::kUInt8 ? 0 : 15);
      if (dtype == DType::kBool) addend = (addend > 6) != (op == ReduceOp::kMin) ? 1 : 0;
      if (k == mine) own[i] = addend;
      const double extreme = op == ReduceOp::kMax ? std::max(whole[i], addend) : std::min(whole[i], addend);
      whole[i] = k == 0 ? addend : (op == ReduceOp::kSum ? whole[i] + addend : extreme);
    }
  }
  const DistTensor shard = to_local(tensor(own, shape, mesh, with_partial_as(placements, Replicate())));
  return {from_local(cast(shard, dtype), mesh, placements, shape), whole};
}

testing::AssertionResult holds(const DistTensor& x, const Numbers& whole) {
  const DistTensor reduced = reshard(x, with_partial_as(x.placements(), Replicate()));
  const Numbers shard = values(to_local(reduced));
  const Box& box = reduced.spec().local_box();
  for (std::size_t i = 0; i < shard.size(); ++i) {
    std::int64_t index = 0;
    for (int dim = 0; dim < x.ndim(); ++dim) {
      const auto within = static_cast<std::int64_t>(i) / box.size.numel(dim + 1, x.ndim()) % box.size[dim];
      index = index * x.shape()[dim] + box.offset[dim] + within;
    }
    if (shard[i] != whole[index]) return testing::AssertionFailure() << "element " << index << " is " << shard[i];
  }
  return testing::AssertionSuccess();
}

// The axis on which the two differ, if there is just one and no other axis shards a dim that it does; otherwise -1.
int lone_change(const Placements& from, const Placements& to) {
  const auto axis = static_cast<int>(std::ranges::mismatch(from, to).in1 - from.begin());
  if (axis == std::ssize(from)) return -1;
  for (int other = 0; other < std::ssize(from); ++other) {
    const bool nests = from[other].is_shard() && (from[other] == from[axis] || from[other] == to[axis]);
    if (other != axis && (from[other] != to[other] || nests)) return -1;
  }
  return axis;
}

void check_counts(const Mesh& mesh, const Placements& from, const Placements& to, const CommStats& used) {
  if (from == to || !mesh.contains_this_rank()) {
    EXPECT_EQ(used.collectives(), 0);
    return;
  }
  const int axis = lone_change(from, to);
  if (axis < 0) return;
  const bool moves = mesh.axes()[axis].size > 1;
  const Placement a = from[axis];
  const Placement b = to[axis];
  EXPECT_EQ(used.all_to_alls, int{moves && a.is_shard() && b.is_shard()});
  EXPECT_EQ(used.reduce_scatters, int{moves && a.is_partial() && b.is_shard()});
  EXPECT_EQ(used.all_gathers, int{moves && a.is_shard() && b.is_replicate()});
  EXPECT_EQ(used.all_reduces, int{moves && a.is_partial() && !b.is_shard()});
  EXPECT_EQ(used.exchanges, 0);
}

// Each pair gets a dtype and kinds of Partial by lot, `rounds` times over.
void check_every_pair(const Shape& shape, const Mesh& source_mesh, const Mesh& target_mesh, int rounds = 1) {
  std::mt19937 random(shape.numel());
  const std::vector<Placements> targets = layouts_of(target_mesh, shape.ndim());
  for (int round = 0; round < rounds; ++round) {
    for (const Placements& source_layout : layouts_of(source_mesh, shape.ndim())) {
      for (const Placements& target_layout : targets) {
        const ReduceOp op = kOps[random() % 3];
        const Placements from = with_partial_as(source_layout, Partial(op));
        const Placements to = with_partial_as(target_layout, Partial(random() % 4 == 0 ? kOps[random() % 3] : op));
        const DType dtype = kDTypes[rounds > 1 ? round % 8 : random() % 8];
        const Source source = make_source(shape, dtype, source_mesh, from, random);
        SCOPED_TRACE(internal::text(source.tensor, " to ", DistAttr{target_mesh, to}));
        const Numbers before = values(to_local(source.tensor));
        DistTensor result;
        const CommStats used = communication_of([&] { result = reshard(source.tensor, target_mesh, to); });
        EXPECT_EQ(result.dist_attr(), (DistAttr{target_mesh, to}));
        EXPECT_TRUE(holds(result, source.whole)) << source.tensor << " to " << result;
        EXPECT_EQ(values(to_local(source.tensor)), before);
        if (source_mesh == target_mesh) check_counts(source_mesh, from, to, used);
      }
    }
  }
}

void check_on_mesh(const std::vector<int>& sizes, const Shape& shape, int rounds = 1) {
  check_every_pair(shape, first_ranks(sizes), first_ranks(sizes), rounds);
}

TEST(EveryPair, OnOneAxisInEveryDType) {
  for (const int size : {1, 2, 3}) check_on_mesh({size}, {5, 2, 3}, 8);
  for (const Shape& shape : {Shape{9, 5}, Shape{0, 3}, Shape{}}) check_on_mesh({8}, shape, 8);
}

TEST(EveryPair, OnTwoAxes) {
  check_on_mesh({2, 2}, {3, 1, 5});
  check_on_mesh({2, 3}, {7, 4});
  check_on_mesh({4, 2}, {5, 9});
  check_on_mesh({1, 3}, {4, 2});
}

TEST(EveryPair, OnThreeAxes) {
  check_on_mesh({2, 2, 2}, {5, 7});
  check_on_mesh({2, 1, 3}, {7});
}

TEST(EveryPair, AcrossMeshes) {
  const Mesh square = first_ranks({2, 2});
  const Mesh overlapping({{"a", 3}, {"b", 2}}, {6, 2, 7, 0, 4, 3});
  const Mesh reversed({{"a", 2}, {"b", 2}}, {3, 2, 1, 0});
  check_every_pair({5, 3}, square, ranks_from(5, 3));
  check_every_pair({5, 3}, ranks_from(7, 1), square);
  check_every_pair({5, 3}, square, overlapping);
  check_every_pair({7}, overlapping, square);
  check_every_pair({7}, square, reversed);
  check_every_pair({}, square, line());
}

TEST(Reshard, SendsOnlyTheBoxesThatAnotherMeshNeeds) {
  const DistTensor x = ones({8, 4}, ranks_from(0, 4), {Shard(0)});
  const Mesh other = ranks_from(4, 4);
  EXPECT_EQ(communication_of([&] { reshard(x, other, {Shard(1)}); }).bytes, 8 * sizeof(float));
}

TEST(Reshard, GathersNestedShardsInOrder) {
  const DistTensor x = arange(8, first_ranks({2, 2}), {Shard(0), Shard(0)});
  EXPECT_EQ(values(reshard(x, {})), (Numbers{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST(Reshard, MovesMoreElementsThanAnIntCanCount) {
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE) < std::int64_t{7} << 30)
    GTEST_SKIP() << "it needs 4 GiB to spare";
  constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 8;
  {
    const DistTensor x = full({kCount}, 7, ranks_from(0, 1), {}, {DType::kUInt8});
    if (world_rank() == 0) ++x.local().data<std::uint8_t>()[kCount - 1];
    const DistTensor moved = reshard(x, ranks_from(1, 1), {Shard(0)});
    EXPECT_EQ(item<int>(select(moved, 0, 0)), 7);
    EXPECT_EQ(values(slice(moved, 0, -2, kCount)), (Numbers{7, 8}));
  }
  empty_cache(Device::kCpu);
}

}  // namespace
}  // namespace meshgrad::test
