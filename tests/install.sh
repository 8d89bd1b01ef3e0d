#!/usr/bin/env bash
# Installs and packs from a clone, moves the clone away, and uses what is left.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../scripts/common.sh"

make_scratch
checkout=$(pwd -P)
ucx=$(configured SRD_UCX_PREFIX)
clone=$scratch/clone
staged=$scratch/stage/opt/srd
unpacked="$scratch/another place"

install_from_clone() {
  git clone --quiet "file://$checkout" "$clone"
  git diff --quiet HEAD || git diff --binary HEAD | git -C "$clone" apply
  # Downloads and compiled dependencies are reused, to save minutes.
  ln -s "$checkout/.deps" "$clone/.deps"
  mkdir -p "$clone/target/release"
  cp -a "$built"/{.fingerprint,build,deps} "$clone/target/release"
  unset CARGO_TARGET_DIR MAKEFLAGS
  make -C "$clone" install dist DESTDIR="$scratch/stage" PREFIX=/opt/srd
  mkdir "$unpacked"
  tar --extract --file "$clone"/dist/ucx-srd-*.tar.gz --directory "$unpacked" --strip-components 1
  mv "$clone" "$scratch/moved away"
}

# Leaves the checkout, and lets the system offer UCX and nothing of ours.
as_a_user() {
  cd /
  export PATH=$ucx/bin:/usr/bin:/bin
}

selftest() {
  as_a_user
  "$1/bin/ucx-srd" selftest --sim --no-timing | tee "$scratch/report"
  grep -F "$(realpath "$1")/lib/libuct_srd.so" "$scratch/report"
}

plugin_path() {
  local ending
  as_a_user
  for ending in so so.0 so.0.0.0; do
    [[ $1/lib/libuct_srd.$ending -ef $1/lib/libuct_srd.so ]] || die "libuct_srd.$ending is not the plugin."
  done
  "$1/bin/ucx-srd" run --sim --builtin -- env UCX_PLUGIN_PATH="$1/lib" ucx_info -d -t srd >"$scratch/devices"
  grep 'Component: srd$' "$scratch/devices"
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

check "make install and make dist in a clone" install_from_clone
check "installed: selftest" selftest "$staged"
check "installed: UCX_PLUGIN_PATH" plugin_path "$staged"
check "tarball: selftest" selftest "$unpacked"
check "tarball: UCX_PLUGIN_PATH" plugin_path "$unpacked"
check "the plugin needs only the C runtime" needs_only_the_c_runtime "$staged/lib/libuct_srd.so"
check "the plugin exports only its entry points" exports_only_its_entry_points "$staged/lib/libuct_srd.so"
summary
