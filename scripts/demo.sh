#!/usr/bin/env bash
# Runs stock ucx_perftest between two processes over the plugin, on an EFA if there is one.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

PATH=$(configured SRD_UCX_PREFIX)/bin:$PATH
make_scratch

if grep -qs '^0xefa' /sys/class/infiniband/*/device/device; then
  echo "Running on this machine's EFA, with both processes on this host."
  # The two processes share this host, where UCX would otherwise use shared memory.
  run=(env UCX_TLS=srd ucx-srd run --)
else
  echo "This machine has no EFA, so this runs on the software device. Its timings say nothing about a NIC."
  run=(ucx-srd run --sim --counters="$scratch/counters" --)
fi

echo
echo "The srd that UCX lists (this plugin is component srd, and the built-in one is in component ib):"
"${run[@]}" ucx_info -v -d -t srd >"$scratch/devices"
awk '/Library version/ { print "  UCX " $NF }
     /Component:/ { component = $NF }
     /Device:/ { print "  component " component ", transport srd, device " $NF }' "$scratch/devices" |
  tee "$scratch/listed"
if ! grep -q 'component srd,' "$scratch/listed" || grep -q 'component ib,' "$scratch/listed"; then
  die "The plugin is not the srd in use; 'ucx-srd doctor' says why."
fi

# Prints one column of a test's final line. Usage: measure LABEL COLUMN FORMAT PERFTEST_OPTION...
measure() {
  local label=$1 column=$2 format=$3 wqes=
  shift 3
  "${run[@]}" scripts/perftest.sh -f -v "$@" >"$scratch/result"
  if [[ -f $scratch/counters ]]; then
    wqes="$(counter "$scratch/counters" wqes) WQEs, $(counter "$scratch/counters" inline_wqes) inline"
  fi
  awk -F, -v label="$label" -v column="$column" -v format="  %-24s $format   %s\n" -v wqes="$wqes" \
    '/^ *[0-9]+,/ { printf format, label, $column, wqes; found = 1 } END { exit !found }' "$scratch/result" ||
    die "ucx_perftest gave no result: $(<"$scratch/result")"
}

echo
echo "ucx_perftest between two processes:"
measure "8 B tag latency" 2 "%10.2f us   " -t tag_lat -s 8 -n 5000 -w 100
measure "8 B tag message rate" 8 "%10.0f msg/s" -t tag_bw -s 8 -n 500000 -w 1000
measure "1 MiB put bandwidth" 6 "%10.0f MB/s " -t ucp_put_bw -s 1048576 -n 500 -w 10
