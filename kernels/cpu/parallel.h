#pragma once

#include <cstdint>

namespace meshgrad::kernels::cpu {

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

// The threads that `count` items are worth, if each costs about as much as adding `cost` floats.
int threads_for(std::int64_t count, std::int64_t cost);

using RangeFunction = void (*)(const void* context, std::int64_t first, std::int64_t last);
void run_ranges(std::int64_t count, std::int64_t cost, RangeFunction function, const void* context);

// Calls `body(first, last)` on one non-empty part of [0, count) for each thread that the work is worth. The body must
// not create or destroy tensors. If several parts throw, the caller gets the error of the earliest.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t cost, const Body& body) {
  const RangeFunction call = [](const void* context, std::int64_t first, std::int64_t last) {
    (*static_cast<const Body*>(context))(first, last);
  };
  run_ranges(count, cost, call, &body);
}

}  // namespace meshgrad::kernels::cpu
