#!/usr/bin/env bash
# Installs conda-forge packages into .deps/NAME, unless they are there, and prints that prefix.
# Usage: scripts/conda-env.sh NAME PACKAGE...
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

name=$1
shift
prefix=$deps/$name
stamp="$prefix/.packages"

if [[ ! -f $stamp || $(<"$stamp") != "$*" ]]; then
  installer=$(type -P micromamba mamba conda | head -n 1) || true
  if [[ -z $installer ]]; then
    echo "Cannot install $*: none of micromamba, mamba and conda is on PATH." >&2
    echo "Install micromamba (https://mamba.readthedocs.io) and run make again." >&2
    exit 1
  fi
  echo "Installing $* into $prefix" >&2
  rm -rf "$prefix"
  "$installer" create --yes --quiet --override-channels --channel conda-forge --prefix "$prefix" "$@" >&2
  echo "$*" >"$stamp"
fi
echo "$prefix"
