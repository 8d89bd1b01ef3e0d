#!/usr/bin/env bash
# Installs a pinned package that the tests use into .deps, unless it is there, and prints where.
#   ucx VERSION | ucx wheel-VERSION | ucx nixl    the directory of UCX's libraries, without rdma-core
#   rdma-core VERSION | rdma-core debian          the directory of libibverbs and libefa
#   nixl                                          a directory for PYTHONPATH
#   openmpi | mpich | python | lint               a prefix
#   actionlint | auditwheel | qemu                a prefix
#   gcc ARCH | rust aarch64                       a prefix, of a compiler for glibc 2.28
#   dask                                          a Python environment with Dask and UCXX
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

wheel() {
  local directory=$deps/${1/==/-} python
  if [[ ! -d $directory ]]; then
    python=$(scripts/package.sh python)
    echo "Installing $1 into .deps" >&2
    rm -rf "$directory.new"
    "$python/bin/python" -m pip install --quiet --no-deps --only-binary :all: --root-user-action ignore \
      --target "$directory.new" "$1" >&2
    mv "$directory.new" "$directory"
  fi
  echo "$directory"
}

# Installs a package with all that it needs, which may include start-up hooks, into an environment of its own.
environment() {
  local directory=$deps/${1/==/-} python
  if [[ ! -d $directory ]]; then
    python=$(scripts/package.sh python)/bin/python
    echo "Installing $1 into .deps" >&2
    "$python" -m venv --clear --without-pip "$directory.new"
    "$python" -m pip --python "$directory.new/bin/python" install --quiet --only-binary :all: "$1" >&2
    mv "$directory.new" "$directory"
  fi
  echo "$directory"
}

# Unpacks the distribution's packages. Package lists of its own spare it the need for root.
debian_rdma_core() {
  local directory=$deps/rdma-core-debian apt package
  if [[ ! -d $directory ]]; then
    echo "Unpacking the distribution's rdma-core into .deps" >&2
    make_scratch
    mkdir -p "$scratch/lists/partial" "$scratch/cache"
    apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
      -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update >&2
    (cd "$scratch" && "${apt[@]}" download libibverbs1 ibverbs-providers libnl-3-200 libnl-route-3-200) >&2
    for package in "$scratch"/*.deb; do
      dpkg-deb --extract "$package" "$scratch/root"
    done
    mkdir -p "$directory.new"
    find "$scratch/root" -path '*-linux-gnu/lib*.so.*' -exec cp -a -t "$directory.new" {} +
    mv "$directory.new" "$directory"
  fi
  echo "$directory"
}

shopt -s inherit_errexit
suffix=
case "$*" in
  "ucx nixl") found=$(scripts/package.sh nixl) suffix=/nixl_cu12.libs ;;
  "ucx wheel-"*) found=$(wheel "libucx-cu12==${2#wheel-}") suffix=/libucx/lib ;;
  "ucx "*) found=$(scripts/conda-env.sh "ucx-$2" --no-deps "ucx=$2") suffix=/lib ;;
  "rdma-core debian") found=$(debian_rdma_core) ;;
  "rdma-core "*) found=$(scripts/conda-env.sh "rdma-core-$2" "rdma-core=$2") suffix=/lib ;;
  nixl) found=$(wheel nixl-cu12==1.5.2) ;;
  dask) found=$(environment distributed-ucxx-cu12==0.52.0) ;;
  openmpi) found=$(scripts/conda-env.sh openmpi openmpi=5.0.11 ucx=1.22.0 rdma-core=65.0) ;;
  mpich) found=$(scripts/conda-env.sh mpich mpich=5.0.2 ucx=1.22.0 rdma-core=65.0) ;;
  python) found=$(scripts/conda-env.sh python python=3.11 pip numpy=2) ;;
  lint) found=$(scripts/conda-env.sh lint shellcheck=0.11.0 ruff=0.16.9 mypy=2.3.0) ;;
  actionlint) found=$(scripts/conda-env.sh actionlint actionlint=1.7.12) ;;
  auditwheel) found=$(scripts/conda-env.sh auditwheel auditwheel=6.6.0) ;;
  "gcc x86_64") found=$(scripts/conda-env.sh gcc-x86_64 gcc_impl_linux-64=14.3.0 sysroot_linux-64=2.28) ;;
  "gcc aarch64") found=$(scripts/conda-env.sh gcc-aarch64 gcc_impl_linux-aarch64=14.3.0 sysroot_linux-aarch64=2.28) ;;
  "rust aarch64") found=$(scripts/conda-env.sh rust-aarch64 rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0) ;;
  qemu) found=$(scripts/conda-env.sh qemu qemu-execve-aarch64=10.2.2) ;;
  *) die "Unknown package '$*'; the top of $0 lists them." ;;
esac
echo "$found$suffix"
