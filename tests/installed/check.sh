#!/usr/bin/env bash
# check.sh CMAKE COMPILER MPIRUN BUILD_FOLDER: installs the build, then builds and runs the tour outside the checkout.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" --install "$4" --prefix "$work/the prefix" >/dev/null
cp "$here/tour.cc" "$here/consumer/CMakeLists.txt" "$work"
"$1" -S "$work" -B "$work/build" -DCMAKE_CXX_COMPILER="$2" -DCMAKE_PREFIX_PATH="$work/the prefix" >/dev/null
"$1" --build "$work/build"
if "$2" -std=c++20 -M -I "$work/the prefix/include" "$work/tour.cc" | grep -E '/(mpi|cuda_runtime|dnnl)\.h|/absl/'; then
  echo "meshgrad.h must include no MPI, CUDA, oneDNN or abseil header" >&2
  exit 1
fi
"$3" -np 4 "$work/build/tour"
