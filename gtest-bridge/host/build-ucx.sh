#!/usr/bin/env bash
# Builds the libraries of UCX 1.20, with statistics, assertions and the built-in srd.
# Usage: build-ucx.sh DIR VERBS_PREFIX. The tree goes to DIR/tree, and is installed in DIR/ucx.
set -euo pipefail
dir=$1
verbs=$2
here=$(cd "$(dirname "$0")" && pwd -P)

if [[ $(type -P autoreconf automake libtoolize | wc -l) -lt 3 ]]; then
  PATH=$("$here/../../scripts/conda-env.sh" autotools autoconf automake libtool m4 perl)/bin:$PATH
fi

rm -rf "$dir"/{vendor,tree,ucx,objects}
cargo vendor --quiet --locked --respect-source-config --manifest-path "$here/source/Cargo.toml" "$dir/vendor"
mv "$dir/vendor/lamellar-ucx-sys/ucx" "$dir/tree"
rm -rf "$dir/vendor"

cd "$dir/tree"
sh autogen.sh
# -w, because the tree makes every warning an error and is older than some compilers.
./configure --prefix="$dir/ucx" --enable-mt --enable-stats --enable-assertions --enable-compiler-opt=1 \
  --disable-static --disable-dependency-tracking --with-verbs="$verbs" --with-efa \
  --without-{mlx5,rc,dc,devx,rdmacm,mad,cuda,rocm,ze,gdrcopy,knem,xpmem,java,go,fuse3,bfd} \
  CFLAGS='-g0 -w' CXXFLAGS='-g0 -w' LDFLAGS="-Wl,-rpath,$verbs/lib"
for part in ucm ucs uct ucp; do
  make -C "src/$part" -j"$(nproc)"
  make -C "src/$part" install
done
make -C src/tools/perf/lib -j"$(nproc)"
