// Comparisons, which give bool tensors, and choices by them. They broadcast and promote as in PyTorch.
#pragma once

#include "meshgrad/dist_tensor/dist_tensor.h"
#include "meshgrad/runtime/scalar.h"

namespace meshgrad {

DistTensor eq(const DistTensor& a, const DistTensor& b);
DistTensor eq(const DistTensor& a, Scalar b);
DistTensor ne(const DistTensor& a, const DistTensor& b);
DistTensor ne(const DistTensor& a, Scalar b);
DistTensor lt(const DistTensor& a, const DistTensor& b);
DistTensor lt(const DistTensor& a, Scalar b);
DistTensor le(const DistTensor& a, const DistTensor& b);
DistTensor le(const DistTensor& a, Scalar b);
DistTensor gt(const DistTensor& a, const DistTensor& b);
DistTensor gt(const DistTensor& a, Scalar b);
DistTensor ge(const DistTensor& a, const DistTensor& b);
DistTensor ge(const DistTensor& a, Scalar b);

// Anything but zero counts as true.
DistTensor logical_not(const DistTensor& x);
DistTensor logical_and(const DistTensor& a, const DistTensor& b);
DistTensor logical_or(const DistTensor& a, const DistTensor& b);

// a where the bool `condition` holds, and b elsewhere.
DistTensor where(const DistTensor& condition, const DistTensor& a, const DistTensor& b);
DistTensor where(const DistTensor& condition, const DistTensor& a, Scalar b);
DistTensor where(const DistTensor& condition, Scalar a, const DistTensor& b);

// x with `value` where the bool `mask`, which broadcasts to x, holds.
DistTensor masked_fill(const DistTensor& x, const DistTensor& mask, Scalar value);

// Zeroes the last two dims above, or below, a diagonal. 0 is the main one, and positive ones lie above it.
DistTensor tril(const DistTensor& x, std::int64_t diagonal = 0);
DistTensor triu(const DistTensor& x, std::int64_t diagonal = 0);

inline DistTensor operator==(const DistTensor& a, const DistTensor& b) { return eq(a, b); }
inline DistTensor operator==(const DistTensor& a, Scalar b) { return eq(a, b); }
inline DistTensor operator==(Scalar a, const DistTensor& b) { return eq(b, a); }
inline DistTensor operator!=(const DistTensor& a, const DistTensor& b) { return ne(a, b); }
inline DistTensor operator!=(const DistTensor& a, Scalar b) { return ne(a, b); }
inline DistTensor operator!=(Scalar a, const DistTensor& b) { return ne(b, a); }
inline DistTensor operator<(const DistTensor& a, const DistTensor& b) { return lt(a, b); }
inline DistTensor operator<(const DistTensor& a, Scalar b) { return lt(a, b); }
inline DistTensor operator<(Scalar a, const DistTensor& b) { return gt(b, a); }
inline DistTensor operator<=(const DistTensor& a, const DistTensor& b) { return le(a, b); }
inline DistTensor operator<=(const DistTensor& a, Scalar b) { return le(a, b); }
inline DistTensor operator<=(Scalar a, const DistTensor& b) { return ge(b, a); }
inline DistTensor operator>(const DistTensor& a, const DistTensor& b) { return gt(a, b); }
inline DistTensor operator>(const DistTensor& a, Scalar b) { return gt(a, b); }
inline DistTensor operator>(Scalar a, const DistTensor& b) { return lt(b, a); }
inline DistTensor operator>=(const DistTensor& a, const DistTensor& b) { return ge(a, b); }
inline DistTensor operator>=(const DistTensor& a, Scalar b) { return ge(a, b); }
inline DistTensor operator>=(Scalar a, const DistTensor& b) { return le(b, a); }

}  // namespace meshgrad
