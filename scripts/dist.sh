#!/usr/bin/env bash
# Packs what `make` built into a relocatable tarball in dist/.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

version=$(ucx-srd --version)
name=${version/ /-}-linux-$(uname -m)
make_scratch
scripts/install.sh "$scratch/$name" >/dev/null
mkdir -p dist
tar --create --gzip --owner 0 --group 0 --sort name --file "dist/$name.tar.gz" --directory "$scratch" "$name"
echo "Wrote dist/$name.tar.gz"
