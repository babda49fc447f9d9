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

# Prints the folder of cuDNN's frontend headers, which NVIDIA ships in a Python wheel. They are optional: without nvcc,
# or if the download fails, it prints nothing and attention on a GPU takes the portable path.
cudnn_frontend() {
  local version=1.18.0 download
  local folder=$cache/cudnn-frontend-$version
  if [[ ! -d $folder ]] && { command -v nvcc || [[ -x /usr/local/cuda/bin/nvcc ]]; } >/dev/null; then
    download=$(mktemp -d "$folder.XXXXXX")
    # The headers are the same in the wheels for all versions of Python.
    python -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --retries 1 --dest "$download" \
      "nvidia-cudnn-frontend==$version" >&2 && python -m zipfile -e "$download"/*.whl "$download/wheel" &&
      mv -T "$download/wheel" "$folder" || echo "run: building without cuDNN's attention" >&2
    rm -rf "$download"
  fi
  [[ ! -d $folder ]] || echo "$folder"
}

enter_toolchain() {
  toolchain=$(environment "$root/environment.yml")
  export PATH=$root/build/bin:$toolchain/bin:$PATH
  export CMAKE_PREFIX_PATH=$toolchain${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export MESHGRAD_CACHE=$cache
  # One host: shared memory only, any user, more ranks than cores, and no binding, so that ranks can share out threads.
  export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,sm}
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export PRTE_MCA_rmaps_default_mapping_policy=${PRTE_MCA_rmaps_default_mapping_policy:-:oversubscribe}
  export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}
}
