#!/usr/bin/env bash
# package.sh BUILD TOOLCHAIN: packs a finished build, with all that it takes from the toolchain, into an archive that
# runs from any folder. NVIDIA's libraries and the C library are left to the host.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$1
toolchain=$(realpath "$2")
name=meshgrad-$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$build/CMakeCache.txt")-linux-$(uname -m)
stage=$build/package/$name

add_own_files() {
  cmake --install "$build" --prefix "$stage" >/dev/null
  mkdir -p "$stage"/{bin,libexec,share/meshgrad}
  local file
  for file in "$build"/bin/*; do
    # Programs built with a sanitizer test the stand-in GPU, which is not shipped.
    [[ $(readelf --dynamic "$file") == *libasan* ]] || cp "$file" "$stage/bin/"
  done
  while IFS= read -r file; do
    # shellcheck disable=SC2016
    cmake -DFILE="$file" '-DRPATH=$ORIGIN/../lib:/usr/local/cuda/lib64' -P "$root/scripts/package/set_rpath.cmake" \
      >/dev/null
    strip --strip-unneeded "$file"
  done < <(find "$stage/bin" "$stage/lib" -maxdepth 1 -type f)
  for file in tests/data bench/{torch_peer,gpt_sizes}.py docs README.md LICENSE; do
    [[ ! -e $root/$file ]] || cp -r "$root/$file" "$stage/share/meshgrad/"
  done
}

# Its programs already look for libraries in ../lib.
add_open_mpi() {
  cp -L "$toolchain/bin/mpirun" "$stage/libexec/"
  cp -L "$toolchain"/bin/{prterun,prted} "$stage/bin/"
  cp -rL "$toolchain"/share/{openmpi,prte,pmix} "$stage/share/"
  rm -rf "$stage/share/prte/rst" "$stage"/share/*/*-wrapper-data.txt
  mkdir -p "$stage/etc" "$stage/lib/openmpi"
  cp "$toolchain"/etc/{openmpi,prte,pmix}-mca-params.conf "$toolchain/etc/prte-default-hostfile" "$stage/etc/"
  cp -rL "$toolchain/lib/pmix" "$stage/lib/"
}

# Prints the toolchain's libraries that the staged files need, directly or not.
needed_libraries() {
  find "$stage"/{bin,lib,libexec} -type f \( -perm -u+x -o -name '*.so*' \) -print0 |
    LD_LIBRARY_PATH=$toolchain/lib xargs -0 ldd | awk -v prefix="$toolchain/" 'index($3, prefix) == 1 { print $1 }' |
    sort -u
}

add_libraries() {
  local library record unpacked notices=$stage/share/meshgrad/third_party
  mkdir -p "$notices"
  for library in $(needed_libraries); do
    cp -L "$toolchain/lib/$library" "$stage/lib/"
    strip --strip-unneeded "$stage/lib/$library"
    grep -lF "\"lib/$library\"" "$toolchain"/conda-meta/*.json
  done | sort -u | while IFS= read -r record; do
    echo "$(basename "$record" .json): $(sed -n 's/^ *"license": "\(.*\)",$/\1/p' "$record")"
    unpacked=$(sed -n 's/^ *"extracted_package_dir": "\(.*\)",$/\1/p' "$record")
    [[ ! -d $unpacked/info/licenses ]] || cp -r "$unpacked/info/licenses" "$notices/$(basename "$record" .json)"
  done >"$notices/packages.txt"
}

# A user's compiler may bring an older C++ library than meshgrad needs, so programs are linked against the archive's.
offer_cpp_library() {
  ln -s libstdc++.so.6 "$stage/lib/libstdc++.so"
  cat >>"$stage/lib/cmake/meshgrad/meshgradConfig.cmake" <<'END'
get_filename_component(_meshgrad_lib "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
set_property(TARGET meshgrad::meshgrad APPEND PROPERTY INTERFACE_LINK_DIRECTORIES "${_meshgrad_lib}")
END
}

rm -rf "$build/package" "$build"/meshgrad-*.tar.xz
add_own_files
add_open_mpi
add_libraries
offer_cpp_library
install "$root"/scripts/package/{mpirun,check_gpu} "$stage/bin/"
(cd "$build/package" && cmake -E tar cJf "$build/$name.tar.xz" "$name")
rm -rf "$build/package"
echo "$build/$name.tar.xz"
