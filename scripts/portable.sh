#!/usr/bin/env bash
# Builds for glibc 2.28 and later, and installs into a directory. Usage: scripts/portable.sh ARCH DIR
root=$(realpath -m -- "$2")
# shellcheck source=scripts/toolchain.sh
source "$(dirname "$0")/toolchain.sh"

use_toolchain "$1"
# A package must not look for libraries in a directory of the machine that built it.
export SRD_LIBRARY_PATH=
make --no-print-directory install PREFIX="$root" DESTDIR=
