# Sourced by ./run, which sets $root: creates conda environments in the user's cache folder and enters the toolchain.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/meshgrad

# Prints the folder of the environment that the file $1 describes, creating it if need be. The folder's name holds the
# file's checksum, so checkouts of different versions do not disturb each other.
environment() {
  local prefix manager
  prefix=$cache/env-$(tr -d '\r' <"$1" | sha256sum | cut -c1-12)
  if [[ ! -f $prefix/.complete ]]; then
    manager=$(command -v micromamba || command -v mamba || command -v conda) || {
      echo "run: the toolchain needs micromamba, mamba or conda, and none is on PATH." >&2
      echo "Install one: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
      return 1
    }
    mkdir -p "$cache"
    (
      flock 9
      [[ ! -f $prefix/.complete ]] || exit 0
      echo "Creating $(basename "$1")'s environment in $prefix (once)" >&2
      rm -rf "$prefix"
      "$manager" env create --yes --quiet --prefix "$prefix" --file "$1" >&2 && touch "$prefix/.complete"
    ) 9>"$prefix.lock" || return 1
  fi
  echo "$prefix"
}

enter_toolchain() {
  toolchain=$(environment "$root/environment.yml")
  export PATH=$root/build/bin:$toolchain/bin:$PATH
  export CMAKE_PREFIX_PATH=$toolchain${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  # One host: shared memory only, any user, more ranks than cores, and no binding, so that ranks can share out threads.
  export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,sm}
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
  export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}
}
