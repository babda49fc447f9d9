#include "meshgrad/kernels/cpu/parallel.h"

#include <omp.h>

#include <algorithm>
#include <exception>

namespace meshgrad::kernels::cpu {
namespace {

// A few microseconds, which is what it takes to start and join a team.
constexpr std::int64_t kWorkPerThread = 1 << 15;

void run_team(int threads, std::int64_t count, RangeFunction function, const void* context) {
  std::exception_ptr error;
  int failed_part = threads;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < threads; ++part) {
    try {
      function(context, count * part / threads, count * (part + 1) / threads);
    } catch (...) {
#pragma omp critical(meshgrad_kernel_error)
      if (part < failed_part) {
        failed_part = part;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace

int threads_for(std::int64_t count, std::int64_t cost) {
  const std::int64_t worthwhile = std::min(count, count * std::min(cost, kWorkPerThread) / kWorkPerThread);
  if (worthwhile < 2 || omp_in_parallel() != 0) return 1;
  return static_cast<int>(std::min<std::int64_t>(worthwhile, omp_get_max_threads()));
}

void run_ranges(std::int64_t count, std::int64_t cost, RangeFunction function, const void* context) {
  if (count <= 0) return;
  const int threads = threads_for(count, cost);
  if (threads == 1) return function(context, 0, count);
  run_team(threads, count, function, context);
}

}  // namespace meshgrad::kernels::cpu
