#!/usr/bin/env bash
# Fails unless auditwheel finds that a wheel keeps the promise in its name. Usage: tests/releases/manylinux.sh WHEEL
wheel=$(realpath -- "$1")
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

[[ $wheel =~ -manylinux_2_28_([a-z0-9_]+)\.whl$ ]] || die "$wheel is not tagged manylinux_2_28."
verdict=$("$(scripts/package.sh auditwheel)/bin/auditwheel" show "$wheel")
echo "$verdict"
tr '\n' ' ' <<<"$verdict" | grep -qE "following platform tag: \"manylinux_2_(1.|2[0-8])_${BASH_REMATCH[1]}\"" ||
  die "It needs more than manylinux_2_28 offers."
