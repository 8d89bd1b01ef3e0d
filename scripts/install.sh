#!/usr/bin/env bash
# Copies what `make` built into a directory, which may be moved afterwards. Usage: scripts/install.sh DIR
root=$(realpath -m -- "${1/#\~\//$HOME/}")
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

install -D -t "$root/bin" "$built/ucx-srd"
install -D -t "$root/lib" "$built/libefa_sim.so"
# UCX looks for a plugin with the file name ending by which its own libraries were loaded.
install "$built/libuct_srd.so" "$root/lib/libuct_srd.so.0.0.0"
ln -sf libuct_srd.so.0.0.0 "$root/lib/libuct_srd.so.0"
ln -sf libuct_srd.so.0.0.0 "$root/lib/libuct_srd.so"
install -D -m 644 -t "$root/share/doc/ucx-srd" README.md LICENSE
install -D -m 644 -t "$root/share/doc/ucx-srd/docs" docs/*
echo "Installed into $root"
