#!/usr/bin/env bash
# Packs a relocatable tarball into $DIST for each architecture. Usage: scripts/dist.sh ARCH...
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
make_scratch
mkdir -p "$DIST"
for arch; do
  name=ucx-srd-$version-linux-$arch
  scripts/portable.sh "$arch" "$scratch/$name"
  tar --create --gzip --owner 0 --group 0 --sort name --file "$DIST/$name.tar.gz" --directory "$scratch" "$name"
  echo "Wrote $DIST/$name.tar.gz"
done
