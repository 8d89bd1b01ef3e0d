#!/usr/bin/env bash
# Installs in each documented way from a clone, removes the clone, and uses what is left.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../scripts/common.sh"

make_scratch
checkout=$(pwd -P)
arch=$(uname -m)
ucx=$(configured SRD_UCX_PREFIX)
python=$(scripts/package.sh python)/bin/python
clone=$scratch/clone
staged=$scratch/stage/opt/srd
unpacked="$scratch/another place"
from_git=$scratch/from-git
from_wheel=$scratch/from-wheel
unset MAKEFLAGS

# Every package comes from one build. The clone is made first, so that Cargo finds its files older than what
# pip's own clone has built. The directory stays, so the next run compiles no dependency.
share_one_build() {
  export CARGO_TARGET_DIR=${built%/*}/install-test
}

# Usage: pip_in ENVIRONMENT ARGUMENT...
pip_in() {
  [[ -d $1 ]] || "$python" -m venv --without-pip "$1"
  (cd / && "$python" -m pip --python "$1/bin/python" --disable-pip-version-check --no-cache-dir "${@:2}")
}

install_from_git() {
  git clone --quiet "file://$checkout" "$clone"
  if ! git diff --quiet HEAD; then
    git diff --binary HEAD | git -C "$clone" apply --index
    git -C "$clone" -c user.name=test -c user.email=test@localhost commit --quiet --no-gpg-sign -m "Work in progress"
  fi
  share_one_build
  pip_in "$from_git" install "git+file://$clone"
}

install_from_packages() {
  share_one_build
  make -C "$clone" wheel dist ARCH="$arch"
  mv "$clone/dist" "$scratch/dist"
  rm -rf "$clone"
  pip_in "$from_wheel" install --no-index "$scratch"/dist/*.whl
  mkdir "$unpacked"
  tar --extract --file "$scratch"/dist/ucx-srd-*.tar.gz --directory "$unpacked" --strip-components 1
}

# What has been built for the other tests serves.
make_staged() {
  make --old-file=all "$1" DESTDIR="$scratch/stage" PREFIX=/opt/srd
}

# Leaves the checkout, and lets the system offer UCX and nothing of ours.
as_a_user() {
  cd /
  export PATH=$ucx/bin:/usr/bin:/bin
}

selftest() {
  "$1/bin/ucx-srd" selftest --sim --no-timing | tee "$scratch/report"
  grep -F "$(realpath "$1")/lib/libuct_srd.so" "$scratch/report"
}

works() {
  local ending route
  as_a_user
  selftest "$1"
  for ending in so.0 so.0.0.0; do
    cmp "$1/lib/libuct_srd.$ending" "$1/lib/libuct_srd.so"
  done
  # By the plugin path alone, and by both routes.
  for route in --builtin ""; do
    "$1/bin/ucx-srd" run --sim $route -- env UCX_PLUGIN_PATH="$1/lib" ucx_info -d -t srd >"$scratch/devices"
    [[ $(grep -c 'Component: srd$' "$scratch/devices") == 1 ]] || die "UCX does not list the plugin once."
  done
}

# The environment is not activated, and its only UCX is a wheel's. Usage: finds_wheel UCX SITE_FROM_THERE
finds_wheel() {
  local directory rdma_core
  directory=$(scripts/package.sh ucx "$1")
  rdma_core=$(scripts/package.sh rdma-core 65.0)
  realpath "$directory/$2" >"$(echo "$from_git"/lib/python*/site-packages)/wheel.pth"
  cd /
  PATH=/nonexistent LD_LIBRARY_PATH=$rdma_core "$from_git/bin/ucx-srd" selftest --sim --no-timing | tee "$scratch/report"
  grep -F "$directory/libucp" "$scratch/report"
}

# The loader and libraries of glibc 2.28 bind every symbol, and run the program.
runs_on_glibc_2_28() {
  local gcc sysroot libgcc
  gcc=$(scripts/package.sh gcc "$arch")/bin/$arch-conda-linux-gnu-gcc
  sysroot=$("$gcc" -print-sysroot)
  libgcc=$("$gcc" -print-file-name=libgcc_s.so.1)
  cd "$1"
  LD_BIND_NOW=1 LD_PRELOAD=lib/libuct_srd.so:lib/libefa_sim.so \
    "$sysroot/lib64/ld-2.28.so" --library-path "$sysroot/lib64:${libgcc%/*}" bin/ucx-srd --version 2>"$scratch/loader"
  ! grep . "$scratch/loader" || die "The loader complained."
}

# Whoever could make such a directory would choose the libraries that are loaded.
names_no_directory_of_the_build() {
  ! grep -rlF -e "$deps" -e "$checkout" -e /pip-req-build "$1"/bin/ucx-srd "$1"/lib/lib*.so || die "These do."
}

needs_only_the_c_runtime() {
  readelf --dynamic "$1" >"$scratch/dynamic"
  grep NEEDED "$scratch/dynamic" >"$scratch/needed"
  ! grep -vE '\[(lib(c|m|dl|pthread|rt|gcc_s)\.so|ld-linux)' "$scratch/needed" || die "It needs more."
  ! grep -E 'R(UN)?PATH' "$scratch/dynamic" || die "It has a search path."
  grep NODELETE "$scratch/dynamic"
}

exports_only_its_entry_points() {
  nm --dynamic --defined-only --format=posix "$1" | cut -d ' ' -f 1 | sort |
    diff - <(printf '%s\n' ucs_module_global_init uct_query_components)
}

make_uninstall() {
  touch "$staged/lib/libother.so"
  make_staged uninstall
  find "$scratch/stage" ! -type d | diff - <(echo "$staged/lib/libother.so")
  ! make_staged uninstall || die "It did not notice that nothing is there."
}

pip_uninstall() {
  pip_in "$from_wheel" uninstall --yes ucx-srd
  ! find "$from_wheel" -mindepth 1 ! -type d -printf '%P\n' | grep -E 'srd|efa' || die "These are left."
}

check "make install" make_staged install
check "pip install of a git URL" install_from_git
check "make wheel and make dist in a clone, and pip install" install_from_packages
check "what make installed works" works "$staged"
check "the tarball works" works "$unpacked"
check "the wheel works" works "$from_wheel"
check "what pip built finds the UCX of NIXL's wheel" finds_wheel nixl ..
check "what pip built finds the UCX of RAPIDS's wheel" finds_wheel wheel-1.21.0 ../..
check "the wheel is manylinux_2_28" tests/releases/manylinux.sh "$scratch"/dist/*.whl
check "the tarball runs on glibc 2.28" runs_on_glibc_2_28 "$unpacked"
check "a package names no directory of its build" names_no_directory_of_the_build "$from_git"
for tree in "$staged" "$from_wheel"; do
  check "${tree##*/}: the plugin needs only the C runtime" needs_only_the_c_runtime "$tree/lib/libuct_srd.so"
  check "${tree##*/}: it exports only its entry points" exports_only_its_entry_points "$tree/lib/libuct_srd.so"
done
check "make uninstall" make_uninstall
check "pip uninstall" pip_uninstall
summary
