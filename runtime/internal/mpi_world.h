// The job as MPI sees it. Only the runtime's own sources include this header.
#pragma once

#include <mpi.h>

namespace meshgrad::internal {

// The library's private copy of the job's communicator. It is an error to ask when MPI is not running.
MPI_Comm mpi_world();

// Throws if `status`, which `call` returned, is not success.
void check_mpi(int status, const char* call);

}  // namespace meshgrad::internal
