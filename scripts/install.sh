#!/usr/bin/env bash
# Copies what `make` built into a directory, which may be moved afterwards, or removes it from there.
# Usage: scripts/install.sh [--remove] DIR
directory=${*: -1}
root=$(realpath -m -- "${directory/#\~\//$HOME/}")
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

program=$root/bin/ucx-srd
device=$root/lib/libefa_sim.so
plugin=$root/lib/libuct_srd.so
manual=$root/share/doc/ucx-srd

if [[ $1 == --remove ]]; then
  [[ -e $program || -e $plugin || -e $manual ]] || die "Nothing is installed in $root; give the PREFIX of 'make install'."
  rm -rf "$program" "$device" "$plugin"{,.0,.0.0.0} "$manual"
  echo "Removed from $root"
  exit
fi

install -D "$built/ucx-srd" "$program"
install -D "$built/libefa_sim.so" "$device"
# UCX looks for a plugin with the file name ending by which its own libraries were loaded.
install "$built/libuct_srd.so" "$plugin.0.0.0"
ln -sf libuct_srd.so.0.0.0 "$plugin.0"
ln -sf libuct_srd.so.0.0.0 "$plugin"
install -D -m 644 -t "$manual" README.md CHANGELOG.md LICENSE
install -D -m 644 -t "$manual/docs" docs/*
echo "Installed into $root"
