#!/usr/bin/env bash
# Runs the ucx_perftest on PATH between two processes, and prints the client's output.
# On the software device they are on hosts 0 and 1. On a real host, UCX_TLS=srd keeps them off shared memory.
# Usage: ucx-srd run -- scripts/perftest.sh OPTION...
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

make_scratch
# By name, since LD_PRELOAD cannot hold a space.
loopback=$(c_library scripts/loopback.c)
export LD_PRELOAD=${LD_PRELOAD:-}:${loopback##*/} LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$helpers

# Prints the kernel's lines for the TCP sockets that have this local port.
sockets_on() {
  awk -v port="$(printf ':%04X$' "$1")" '$2 ~ port' /proc/net/tcp
}

# The kernel hands out no port in this range by itself.
until port=$((20000 + RANDOM % 10000)) && [[ -z $(sockets_on $port) ]]; do :; done

EFA_SIM_HOST=0 timeout 300 ucx_perftest -p $port >"$scratch/server" 2>&1 &
server=$!
trap 'kill $server 2>/dev/null || true; rm -rf "$scratch"' EXIT
until [[ -n $(sockets_on $port) ]]; do
  kill -0 $server 2>/dev/null || die "ucx_perftest did not start: $(<"$scratch/server")"
  sleep 0.05
done
EFA_SIM_HOST=1 timeout 300 ucx_perftest -p $port 127.0.0.1 "$@" || die "The server said: $(<"$scratch/server")"
wait $server || die "The server failed: $(<"$scratch/server")"
