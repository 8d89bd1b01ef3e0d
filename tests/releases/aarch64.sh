#!/usr/bin/env bash
# Checks the aarch64 wheel, and runs the ring tests for aarch64: under qemu-user, except on such a machine.
# shellcheck source=scripts/toolchain.sh
source "$(dirname "$0")/../../scripts/toolchain.sh"

make_scratch
make --no-print-directory wheel ARCH=aarch64 DIST="$scratch"
tests/releases/manylinux.sh "$scratch"/*_aarch64.whl
"$(scripts/package.sh python)/bin/python" -m zipfile --extract "$scratch"/*.whl "$scratch/wheel"

use_toolchain aarch64
if [[ $(uname -m) != aarch64 ]]; then
  qemu=$(scripts/package.sh qemu)/bin/qemu-execve-aarch64
  libgcc=$("$gcc" -print-file-name=libgcc_s.so.1)
  QEMU_LD_PREFIX=$("$gcc" -print-sysroot)
  export QEMU_LD_PREFIX QEMU_SET_ENV=LD_LIBRARY_PATH=${libgcc%/*} CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=$qemu

  # The program runs on glibc 2.28, with every symbol of both libraries bound.
  (
    cd "$scratch"/wheel/*.data
    chmod +x scripts/ucx-srd
    "$qemu" -E LD_BIND_NOW=1 -E LD_PRELOAD=data/lib/libuct_srd.so:data/lib/libefa_sim.so scripts/ucx-srd --version
  ) 2>&1 | tee "$scratch/log"
  ! grep -qv '^ucx-srd ' "$scratch/log" || die "The loader complained."
fi

cargo test --release -p uct-srd -p efa-io --lib -- efa:: wqe:: | tee "$scratch/log"
grep -q '^test efa::.* ok$' "$scratch/log" || die "No ring test ran."
