// What is decided without communication: meshes, shard geometry, reshard plans and an op's layouts.
#include "meshgrad/dist_tensor/internal/geometry.h"
#include "meshgrad/reshard/internal/planner.h"
#include "meshgrad/reshard/internal/propagation.h"
#include "meshgrad/runtime/internal/fail.h"
#include "support/dist_tensors.h"
#include "support/errors.h"

namespace meshgrad::test {
namespace {

using internal::SpecRef;
using internal::text;

constexpr Replicate R;
constexpr Shard S0(0);
constexpr Shard S1(1);
constexpr Partial P;

SpecRef spec(const Shape& shape, const Mesh& mesh, const Placements& placements) {
  return internal::make_spec(shape, DType::kFloat32, Device::kCpu, mesh, placements);
}

TEST(Mesh, TheLastAxisVariesFastest) {
  const Mesh mesh(parse_mesh_axes("dp:2, tp:4"));
  EXPECT_EQ(mesh, grid());
  EXPECT_EQ(mesh.coordinate(), (std::vector{world_rank() / 4, world_rank() % 4}));
  EXPECT_EQ(mesh.axis("tp"), 1);
  EXPECT_EQ(text(mesh), "dp:2,tp:4");
}

TEST(Mesh, MayHoldSomeRanksInAnyOrder) {
  const Mesh mesh({{"x", 2}}, {5, 2});
  EXPECT_EQ(mesh.contains_this_rank(), world_rank() == 5 || world_rank() == 2);
  const DistTensor x = arange(3, mesh, {S0});
  EXPECT_EQ(x.local().numel(), world_rank() == 5 ? 2 : int{world_rank() == 2});
  EXPECT_EQ(values(x), (Numbers{0, 1, 2}));
}

TEST(Mesh, RefusesBadDescriptions) {
  EXPECT_ERROR(Mesh({{"dp", 3}}), "needs 3 ranks but has 8");
  EXPECT_ERROR(Mesh({{"a", 2}, {"a", 4}}), "different name");
  EXPECT_ERROR(Mesh({{"a", 2}}, {1, 1}), "twice");
  EXPECT_ERROR(Mesh({{"a", 2}}, {1, 8}), "rank 8");
  EXPECT_ERROR(grid().axis("pp"), "no axis");
  for (const char* bad : {"", "dp", "dp:0", "dp:2,", ":2", "dp:2:2", "dp:two"}) {
    EXPECT_ERROR(parse_mesh_axes(bad), "name:size");
  }
}

TEST(Spec, IsCheckedAndInterned) {
  EXPECT_EQ(spec({4, 2}, grid(), {Shard(-1), R}), spec({4, 2}, grid(), {S1, R}));
  EXPECT_EQ(text(*spec({8, 64}, grid(), {S0, P})), "float32[8,64] {dp:S0, tp:P}");
  EXPECT_ERROR(spec({4}, grid(), {S0}), "one placement for each");
  EXPECT_ERROR(spec({4}, grid(), {S1, R}), "Shard(1)");
  EXPECT_ERROR(spec({4}, grid(), {P, Partial(ReduceOp::kMax)}), "mix reductions");
}

TEST(Geometry, PiecesRoundUpAndNestInMeshOrder) {
  std::string pieces;
  for (int i = 0; i < 4; ++i)
    pieces += text(internal::piece_of(5, 4, i).first, '+', internal::piece_of(5, 4, i).size, ' ');
  EXPECT_EQ(pieces, "0+2 2+2 4+1 5+0 ");
  const SpecRef nested = spec({11}, grid(), {S0, S0});
  EXPECT_EQ(nested->local_box().offset[0], (std::vector{0, 2, 4, 6, 6, 8, 10, 11}[world_rank()]));
  EXPECT_EQ(nested->local_box().size[0], (std::vector{2, 2, 2, 0, 2, 2, 1, 0}[world_rank()]));
  EXPECT_EQ(spec({std::int64_t{1} << 40}, line(), {S0})->local_box().offset[0], std::int64_t{world_rank()} << 37);
}

std::string plan(const Placements& from, const Placements& to, const Mesh& mesh = grid()) {
  return text(internal::plan_reshard(*spec({16, 16}, mesh, from), *spec({16, 16}, mesh, to)));
}

TEST(Planner, ChangesOneAxisInOneStep) {
  EXPECT_EQ(plan({S0, S1}, {S0, S1}), "nothing");
  EXPECT_EQ(plan({R, R}, {R, S0}), "slice(tp)");
  EXPECT_EQ(plan({S0, S1}, {R, S1}), "all_gather(dp)");
  EXPECT_EQ(plan({R, S0}, {R, S1}), "all_to_all(tp)");
  EXPECT_EQ(plan({S0, P}, {S0, R}), "all_reduce(tp)");
  EXPECT_EQ(plan({S0, P}, {S0, S1}), "reduce_scatter(tp)");
  EXPECT_EQ(plan({R, S0}, {R, P}), "pad(tp)");
  EXPECT_EQ(plan({R, R}, {P, R}), "keep_on_first(dp)");
}

TEST(Planner, KeepsDataSmallWhileItTravels) {
  EXPECT_EQ(plan({P, R}, {R, S0}), "slice(tp), all_reduce(dp)");
  EXPECT_EQ(plan({P, P}, {R, S0}), "reduce_scatter(tp), all_reduce(dp)");
  EXPECT_EQ(plan({P, P}, {R, R}), "all_reduce(dp,tp)");
  EXPECT_EQ(plan({S0, S1}, {S1, S0}), "exchange");
  EXPECT_EQ(plan({S0, S0}, {R, S0}), "exchange");
  EXPECT_EQ(plan({P, R}, {S1, R}, Mesh({{"dp", 1}, {"tp", 8}})), "nothing");
}

// The kernel's layouts for a product on one axis.
std::string product(const Shape& a_shape, Placement a, const Shape& b_shape, Placement b, bool keep_partial = false) {
  const SpecRef left = spec(a_shape, line(), {a});
  const SpecRef right = spec(b_shape, line(), {b});
  const Spec* const specs[] = {left.get(), right.get()};
  const Rule rule = Rule::einsum("..k,kn->..n", Specs(specs)).reduces(0, 'k').linear_in({0}).linear_in({1});
  const internal::Layouts layouts =
      internal::choose_layouts("product", rule, internal::alternatives_of(rule), Specs(specs), keep_partial);
  return text(layouts.inputs[0][0], ' ', layouts.inputs[1][0], " -> ", layouts.outputs[0][0]);
}

TEST(Propagation, PrefersWhatFitsAndThenTheFewestBytes) {
  EXPECT_EQ(product({8, 8}, R, {8, 8}, R), "R R -> R");
  EXPECT_EQ(product({8, 8}, S0, {8, 8}, R), "S0 R -> S0");
  EXPECT_EQ(product({8, 8}, S1, {8, 8}, R), "S1 S0 -> P");
  EXPECT_EQ(product({800, 8}, S0, {8, 8}, S1), "S0 R -> S0");
  EXPECT_EQ(product({8, 8}, S0, {8, 800}, S1), "R S1 -> S1");
}

TEST(Propagation, PassesAPendingSumOnlyWhenAskedTo) {
  EXPECT_EQ(product({8, 8}, P, {8, 8}, R), "R R -> R");
  EXPECT_EQ(product({8, 8}, P, {8, 8}, R, true), "P R -> P");
  EXPECT_EQ(product({8, 8}, Partial(ReduceOp::kMax), {8, 8}, R, true), "R R -> R");
  EXPECT_ERROR(product({8, 8}, R, {4, 8}, R), "dim 0 of input 1 must be 8");
}

}  // namespace
}  // namespace meshgrad::test
