// Moves one tensor through each kind of reshard, and prints what each step sent.
// Run on four ranks: mpirun -np 4 reshard_tour. With MESHGRAD_V=2 every rank also logs its plans.
#include <meshgrad/meshgrad.h>

#include <iostream>

namespace mg = meshgrad;

namespace {

mg::DistTensor show(const char* title, const mg::DistTensor& x, const mg::Mesh& mesh,
                    const mg::Placements& placements) {
  const mg::CommStats before = mg::comm_stats();
  mg::DistTensor y = mg::reshard(x, mesh, placements);
  const mg::CommStats used = mg::comm_stats() - before;
  if (mg::to_vector<float>(y) != mg::to_vector<float>(x)) throw mg::Error("a reshard must keep the values");
  if (mg::world_rank() != 0) return y;

  std::cout << title << "\n  " << x << " -> " << y.dist_attr() << "\n  rank 0:";
  for (const auto& [count, name] : {std::pair{used.all_gathers, "all-gather"},
                                    {used.all_to_alls, "all-to-all"},
                                    {used.reduce_scatters, "reduce-scatter"},
                                    {used.all_reduces, "all-reduce"},
                                    {used.exchanges, "exchange"}}) {
    if (count > 0) std::cout << ' ' << count << ' ' << name << ',';
  }
  std::cout << ' ' << used.bytes << " bytes; its shard is now " << y.local().shape() << '\n';
  return y;
}

}  // namespace

int main(int argc, char** argv) {
  const mg::Runtime runtime(argc, argv);
  const mg::Mesh mesh({{"dp", 2}, {"tp", 2}});
  const mg::Mesh stage({{"tp", 2}}, {2, 3});
  const mg::Replicate whole;
  const mg::Shard rows(0);
  const mg::Shard columns(1);

  mg::DistTensor x = mg::reshape(mg::arange(30.0, mesh), {5, 6});
  x = show("Splitting is free, and need not be even", x, mesh, {rows, whole});
  x = show("From one dim to another, nothing is gathered", x, mesh, {columns, whole});
  x = show("Two axes may split one dim", x, mesh, {columns, columns});
  x = show("When several axes change, each rank fetches only what it lacks", x, mesh, {rows, columns});
  x = show("Gathering along one axis leaves the other alone", x, mesh, {whole, columns});

  // A product over a split dim is a sum that is still to be done. Outside this scope the op would finish it.
  const mg::KeepPartial keep;
  const mg::DistTensor pending = mg::matmul(x, mg::ones({6, 4}, mesh, {whole, rows}));
  show("A pending sum can be finished on every rank", pending, mesh, {whole, whole});
  x = show("Or each rank can finish just its own part", pending, mesh, {whole, rows});

  show("Another mesh is sent only the boxes that it needs", mg::reshard(x, {rows, rows}), stage, {columns});
}
