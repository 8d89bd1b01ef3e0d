#!/usr/bin/env bash
# Brings the cached build of UCX's gtest program up to date: .deps/gtest/gtest.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd -P)
root=$here/../..
verbs=$(dirname "$(sed -n "s/^SRD_VERBS_INCLUDE = '\(.*\)'$/\1/p" "$root/.cargo/config.toml")")

mkdir -p "$root/.deps/gtest"
cd -P "$root/.deps/gtest"
exec 9>lock
flock 9

logged() {
  "$@" >build.log 2>&1 && return
  tail -n 40 build.log >&2
  echo "Building UCX's gtest failed. The whole output is in $PWD/build.log." >&2
  exit 1
}

recipe="$PWD $verbs $(cat "$here/build-ucx.sh" "$here/source/Cargo.lock" | cksum)"
if [[ ! -f recipe || $(<recipe) != "$recipe" ]]; then
  echo "Building UCX 1.20 and its gtest in .deps/gtest. This takes a few minutes, once." >&2
  rm -f recipe
  logged "$here/build-ucx.sh" "$PWD" "$verbs"
  echo "$recipe" >recipe
fi

# install -C keeps the time of an unchanged file, so the cache outlives a fresh checkout.
mkdir -p cases
for cached in cases/*; do
  [[ -e $here/../$cached ]] || rm -f "$cached" gtest
done
install -C -m 644 "$here"/../cases/* cases
cmp -s "$here/Makefile" Makefile || rm -rf objects
install -C -m 644 "$here/Makefile" .
logged make -j"$(nproc)" VERBS="$verbs"
