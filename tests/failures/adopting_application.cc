// An MPI application that lends meshgrad all its ranks but the first, in reverse order, and carries on afterwards.
#include <iostream>
#include <string>

#include "meshgrad/eager/creation.h"
#include "meshgrad/eager/ops/reduction.h"
#include "meshgrad/eager/values.h"
#include "meshgrad/runtime/adopt_mpi.h"
#include "meshgrad/runtime/error.h"

namespace mg = meshgrad;

namespace {

void print_refusal(MPI_Comm communicator) {
  try {
    const mg::Runtime runtime = mg::adopt_mpi(communicator);
  } catch (const mg::Error& error) {
    std::cout << error.what() + std::string("\n");
  }
}

int sum_with_meshgrad(MPI_Comm communicator, int rank) {
  const mg::Runtime runtime = mg::adopt_mpi(communicator);
  std::cout << "rank " + std::to_string(rank) + " is " + std::to_string(runtime.rank()) + " of " +
                   std::to_string(runtime.size()) + '\n';
  return mg::item<int>(mg::sum(mg::arange(5, mg::Mesh({{"dp", runtime.size()}}), {mg::Shard(0)})));
}

}  // namespace

int main(int argc, char** argv) {
  print_refusal(MPI_COMM_WORLD);
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm lent = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank == 0 ? MPI_UNDEFINED : 0, -rank, &lent);
  int total = 0;
  if (rank == 0) {
    print_refusal(lent);
  } else {
    total = sum_with_meshgrad(lent, rank);
    MPI_Comm_free(&lent);
  }
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) std::cout << "the application's total is " + std::to_string(total) + '\n';
  MPI_Finalize();
}
