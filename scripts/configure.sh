#!/usr/bin/env bash
# Chooses the UCX, rdma-core and libclang to build with, and records them in .cargo/config.toml.
set -euo pipefail
cd "$(dirname "$0")/.."

# libefa's pkg-config version ends in the rdma-core release; 1.5 is the ABI of rdma-core 63.
if pkg-config --exists 'ucx >= 1.22' 'libefa >= 1.5' 2>/dev/null; then
  ucx=$(pkg-config --variable=prefix ucx)
  verbs_include=$(pkg-config --variable=includedir libefa)
  library_path="$(pkg-config --variable=libdir ucx):$(pkg-config --variable=libdir libefa)"
else
  echo "The system has no UCX 1.22 with rdma-core 63 or later (with headers), so using conda-forge's." >&2
  ucx=$(scripts/conda-env.sh ucx ucx=1.22.0 rdma-core=65.0)
  verbs_include=$ucx/include
  library_path=$ucx/lib
fi

mkdir -p .cargo
{
  echo "# Written by scripts/configure.sh."
  echo "[env]"
  echo "SRD_UCX_PREFIX = '$ucx'"
  echo "SRD_VERBS_INCLUDE = '$verbs_include'"
  echo "SRD_LIBRARY_PATH = '$library_path'"
  if [[ -z ${LIBCLANG_PATH:-} && $(PATH=$PATH:/sbin ldconfig -p) != *libclang[.-][s0-9]* ]]; then
    clang=$(scripts/conda-env.sh clang libclang=22.1.6)
    echo "LIBCLANG_PATH = '$clang/lib'"
  fi
  # A libclang may come without stddef.h and the like, so bindgen can fall back on the C compiler's.
  echo "BINDGEN_EXTRA_CLANG_ARGS = '-idirafter $(cc -print-file-name=include)'"
} >.cargo/config.toml.new
mv .cargo/config.toml.new .cargo/config.toml
