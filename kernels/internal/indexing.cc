#include "meshgrad/kernels/internal/indexing.h"

#include "meshgrad/runtime/internal/fail.h"

namespace meshgrad::kernels {

void throw_bad_id(const char* label, std::int64_t id, std::int64_t total) {
  internal::fail(label, " holds ", id, ", which is outside [0, ", total, ')');
}

}  // namespace meshgrad::kernels
