#!/usr/bin/env bash
# Builds the plugin, the software device and ucx-srd for aarch64, and runs the ring tests under qemu-user.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

if [[ $(uname -m) == aarch64 ]]; then
  exec cargo test --release --lib -- efa:: wqe::
fi

tools=$(scripts/package.sh aarch64)
sysroot=$tools/aarch64-conda-linux-gnu/sysroot
gcc=$tools/bin/aarch64-conda-linux-gnu-gcc

export RUSTC=$tools/bin/rustc
export CARGO_TARGET_DIR=${built%/*}/aarch64
export CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$tools/bin/qemu-execve-aarch64
export CC_aarch64_unknown_linux_gnu=$gcc
export AR_aarch64_unknown_linux_gnu=$gcc-ar
gcc_include=$("$gcc" -print-file-name=include)
export BINDGEN_EXTRA_CLANG_ARGS="--sysroot ${sysroot@Q} -isystem ${gcc_include@Q}"
libgcc=$("$gcc" -print-libgcc-file-name)
export QEMU_LD_PREFIX=$sysroot QEMU_SET_ENV=LD_LIBRARY_PATH=${libgcc%/*}

cargo build --release -p uct-srd -p efa-sim -p ucx-srd
make_scratch
cargo test --release -p uct-srd -p efa-io --lib -- efa:: wqe:: | tee "$scratch/log"
grep -q '^test efa::.* ok$' "$scratch/log" || die "No ring test ran."
