# shellcheck shell=bash
# Sourced, in place of common.sh, by the scripts that build for other machines.
# shellcheck source=scripts/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Makes Cargo build for glibc 2.28 on x86_64 or aarch64, and names the linker $gcc. Usage: use_toolchain ARCH
use_toolchain() {
  local arch=$1 specs flags
  [[ $arch == "$(uname -m)" || $arch == aarch64 ]] ||
    die "Cannot build for '$arch' on $(uname -m); give ARCH=$(uname -m) or ARCH=aarch64."
  gcc=$(scripts/package.sh gcc "$arch")/bin/$arch-conda-linux-gnu-gcc
  # The specs that conda installs would give each binary a search path into the compiler's prefix.
  specs=$("$gcc" -print-file-name=builtin.specs)

  # With a target named, these flags spare the build scripts, and override the user's `target-cpu=native`.
  flags=("-Clinker=$gcc" "-Clink-arg=-specs=$specs" -Cdebuginfo=0 -Cstrip=debuginfo)
  # A panic names its source file, and generated code lies in the build directory.
  flags+=("--remap-path-prefix=${built%/*}=target")
  CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f' && echo "${flags[*]}")
  export CARGO_ENCODED_RUSTFLAGS CARGO_BUILD_TARGET=$arch-unknown-linux-gnu

  if [[ $arch != "$(uname -m)" ]]; then
    local sysroot include
    RUSTC=$(scripts/package.sh rust "$arch")/bin/rustc
    sysroot=$("$gcc" -print-sysroot)
    include=$("$gcc" -print-file-name=include)
    export RUSTC BINDGEN_EXTRA_CLANG_ARGS="--sysroot ${sysroot@Q} -isystem ${include@Q}"
  fi
}
