#!/usr/bin/env bash
# check_release.sh [CMAKE_OPTIONS...]: builds and runs the tour outside the checkout, against the archive and then through
# FetchContent, which also gets the options.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$here/../..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$here/tour.cc" "$here/consumer/CMakeLists.txt" "$work"

mkdir "$work/the archive"
tar xf "$("$root/run" package | tail -n 1)" -C "$work/the archive" --strip-components=1
cmake=$("$root/run" exec which cmake)
bare() { env -i HOME="$work" PATH="$work/the archive/bin:/usr/bin:/bin" "$@"; }
bare "$cmake" -S "$work" -B "$work/from_archive" -DCMAKE_PREFIX_PATH="$work/the archive"
bare "$cmake" --build "$work/from_archive"
bare timeout 120 mpirun -np 4 "$work/from_archive/tour"
bare timeout 120 mpirun -np 2 train_gpt --steps=20

"$root/run" exec cmake -S "$work" -B "$work/fetched" -G Ninja -DREPOSITORY="file://$root" \
  -DTAG="$(git -C "$root" rev-parse HEAD)" "$@"
"$root/run" exec cmake --build "$work/fetched"
"$root/run" exec timeout 120 mpirun -np 4 "$work/fetched/tour"
