// Lookups by integer ids. A table that is sharded along the looked-up dim is never gathered. An id outside the table is
// an error on the ranks that hold the id.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"

namespace meshgrad {

// The rows of a [entries, width] table: the result is shaped [ids..., width].
DistTensor embedding(const DistTensor& ids, const DistTensor& table);

// The entries of `dim` that a one-dim `index` names.
DistTensor index_select(const DistTensor& x, int dim, const DistTensor& index);

// Shaped like `index`: x's element at the same position, but with `index` as its place along `dim`.
DistTensor gather(const DistTensor& x, int dim, const DistTensor& index);

}  // namespace meshgrad
