#!/usr/bin/env bash
# Runs the one plugin on real packages of each UCX and rdma-core release, and on each device profile.
# Usage: tests/releases/compat.sh [--corners]
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

make_scratch

release_in() {
  realpath "$1/libefa.so.1" | awk -F. '{ print $(NF - 1) }'
}

oldest=debian
if ! type -P apt-get >/dev/null || (($(release_in "$(scripts/package.sh rdma-core debian)") < 44)); then
  oldest=53.0
  echo "The distribution offers no rdma-core 44 or later, so the oldest is conda-forge's $oldest."
fi

# Puts these releases, and no others, in reach. Usage: use UCX RDMA_CORE
use() {
  ucx=$(scripts/package.sh ucx "$1")
  rdma_core=$(scripts/package.sh rdma-core "$2")
  export LD_LIBRARY_PATH=$rdma_core PATH=$ucx/../bin:$PATH
}

# Every operation on every data path, and the path that these releases call for.
# An rdma-core from before the device cannot work, which the doctor must say.
# Usage: selftest UCX RDMA_CORE PROFILE
selftest() {
  local release direct=direct inline=80
  use "$1" "$2"
  release=$(release_in "$rdma_core")
  if ((release < 53)) && [[ $3 == v4 ]]; then
    ! ucx-srd doctor --sim --profile "$3" --ucx "$ucx" >"$scratch/report" || die "It passed an unknown device."
    grep 'install rdma-core 53 or later' "$scratch/report"
    return
  fi

  ucx-srd selftest --sim --profile "$3" --seed 1 --ucx "$ucx" --no-timing | tee "$scratch/report"
  grep -qF "$(realpath "$ucx")/libucp" "$scratch/report" || die "Another UCX was loaded."
  grep -qF "$(realpath "$rdma_core")/libefa" "$scratch/report" || die "Another rdma-core was loaded."

  if ((release < 59)) || [[ $3 == v1* ]]; then direct=verbs; fi
  if ((release < 63)) || [[ $3 != v[34]* ]]; then inline=32; fi
  grep -q " $direct data path, .* at most $inline\b" "$scratch/report" ||
    die "Expected the $direct data path and at most $inline inline bytes."
}

# UCP in a program that links UCX. Usage: perftest UCX RDMA_CORE PROFILE
perftest() {
  use "$1" "$2"
  LD_LIBRARY_PATH+=:$ucx
  UCX_LOG_LEVEL=debug ucx-srd run --sim --profile "$3" --seed 1 --counters="$scratch/counters" -- \
    scripts/perftest.sh -t tag_bw -s 200000 -n 200 -w 0 >"$scratch/output"
  grep -qE 'inline_wqes' "$scratch/output" || die "The plugin logged no counters."
  local kind moved=0
  for kind in send read write; do
    moved=$((moved + $(counter "$scratch/counters" ${kind}_bytes)))
  done
  ((moved >= 200 * 200000)) || die "The device moved only $moved bytes."
}

# UCX loaded as Python loads it, RTLD_LOCAL. Usage: local_host UCX (LD_PRELOAD | UCX_PLUGIN_PATH)
local_host() {
  local route=() program=$helpers/local_host
  use "$1" 65.0
  mkdir -p "$helpers"
  cc -O2 -Wall -Wextra -Werror -isystem "$(configured SRD_UCX_PREFIX)/include" -o "$program" \
    tests/releases/local-host.c tests/clients/probe.c -ldl
  [[ $2 == LD_PRELOAD ]] || route=(--builtin -- env "UCX_PLUGIN_PATH=$built")
  # Two copies of UCX in one process would take all memory.
  ulimit -v $((16 << 20))
  UCX_TLS=srd ucx-srd run --sim "${route[@]}" "$program" "$(find "$ucx" -name libucp.so -o -name 'libucp-*')"
}

# Integration tests on one UCX. Usage: integration UCX FILTER...
integration() {
  local path directory
  path=$(libraries "$1" 65.0)
  # NIXL's wheel renames its libraries.
  if [[ $1 == nixl ]]; then
    directory=$(mktemp -d -p "$scratch")
    ln -s "${path%%:*}"/libucp-* "$directory/libucp.so.0"
    path=$directory:$path
  fi
  SRD_TEST_LIBRARY_PATH=$path cargo test --release --test srd -- "${@:2}" | tee "$scratch/report"
  grep -q '^test result: ok. [1-9]' "$scratch/report" || die "No test ran."
}

libraries() {
  local ucx rdma_core
  ucx=$(scripts/package.sh ucx "$1")
  rdma_core=$(scripts/package.sh rdma-core "$2")
  echo "$ucx:$rdma_core"
}

# Before release 46, rdma-core does not know of RDMA write. Usage: mixed_libraries RDMA_CORE
mixed_libraries() {
  local peer
  peer=$(libraries 1.22.0 "$1")
  SRD_TEST_PEER_LIBRARY_PATH=$peer integration 1.22.0 whatever_its_rdma_core
}

row() {
  check "$1: UCX $2, rdma-core $3, $4" "$@"
}

check "rdma-core $oldest on one side and 65.0 on the other" mixed_libraries $oldest

if [[ ${1:-} == --corners ]]; then
  row selftest 1.18.1 $oldest v1
  row selftest 1.18.1 65.0 v4
  row selftest 1.22.0 $oldest v3
  row selftest 1.22.0 $oldest v4
  row selftest 1.20.1 59.0 v3
  row selftest nixl 65.0 v3
  row selftest nixl $oldest v3
  row perftest 1.18.1 $oldest v2
  check "an unhandled error: UCX 1.20.1" integration 1.20.1 unhandled::
  check "RTLD_LOCAL: UCX 1.18.1 by LD_PRELOAD" local_host 1.18.1 LD_PRELOAD
  check "RTLD_LOCAL: UCX nixl by UCX_PLUGIN_PATH" local_host nixl UCX_PLUGIN_PATH
  summary
  exit
fi

for host in 1.18.1 1.19.1 1.20.1 wheel-1.21.0 1.22.0 nixl; do
  for library in $oldest 57.0 59.0 60.0 63.1 65.0; do
    for profile in v1-read v2 v3 v4; do
      row selftest $host "$library" $profile
    done
  done
  for profile in v1 send-only read-only v3,v1; do
    row selftest $host 65.0 $profile
  done
  if [[ $host != nixl ]]; then
    row perftest $host $oldest v1
    row perftest $host 65.0 v3
  fi
  SRD_TEST_EVERY_JOB=1 check "UCP's choices: UCX $host" integration $host every_difference_is_chosen
  check "an unhandled error, and read-only memory: UCX $host" integration $host unhandled:: registration::
  check "RTLD_LOCAL: UCX $host by LD_PRELOAD" local_host $host LD_PRELOAD
done
for host in 1.20.1 nixl; do
  check "beside the built-in: UCX $host" integration $host rollout::with_keep_a rollout::one_worker
done
for host in 1.22.0 wheel-1.22.0 nixl; do
  check "RTLD_LOCAL: UCX $host by UCX_PLUGIN_PATH" local_host $host UCX_PLUGIN_PATH
done
summary
