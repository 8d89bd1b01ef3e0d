#!/usr/bin/env bash
# Runs real clients across the nodes of a software fabric, with reordering on and no setting of UCX.
# Usage: [PROFILE=harsh] [SEED=N] tests/clients/run.sh JOB...
# A JOB is a function of mpi.sh, python.sh or rollout.sh, or the first word of some: openmpi, openshmem, mpich, nixl, dask or recipes.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"
# shellcheck source=tests/clients/mpi.sh
source tests/clients/mpi.sh
# shellcheck source=tests/clients/python.sh
source tests/clients/python.sh
# shellcheck source=tests/clients/rollout.sh
source tests/clients/rollout.sh

make_scratch
[[ $helpers != *[\ :]* ]] || die "LD_PRELOAD cannot hold this path; move the checkout to one without a space or colon."
loopback=$(c_library scripts/loopback.c)
probe=$(c_library tests/clients/probe.c -isystem "$(configured SRD_UCX_PREFIX)/include" -ldl)
: "${PROFILE:=v3}" "${SEED:=1}" "${PATIENCE:=900}"

# Runs a command on host0 of four. Usage: on_fabric [OPTION_OF_RUN...] -- COMMAND...
on_fabric() {
  LD_PRELOAD=$loopback TMPDIR=$(mktemp -d -p "$scratch") timeout --kill-after 10 "$PATIENCE" \
    ucx-srd run --sim --hosts 4 --profile "$PROFILE" --seed "$SEED" --counters="$scratch/counters" "$@" \
    </dev/null 2>&1 | stdbuf -oL tr -d '\0' | tee "$scratch/output"
}

# The same, and fails unless so many processes sent through this plugin, and nothing went as a datagram.
# Usage: job PROCESSES [OPTION_OF_RUN...] -- COMMAND...
job() {
  on_fabric "${@:2}"
  echo "Device counters:"
  grep -E '^(wqes|datagrams|reordered|errors|(send|read|write)_bytes) ' "$scratch/counters" |
    awk '{ printf "  %-13s%s\n", $1, $2 }'

  (($(reported "plugin WQEs" | grep -c '^[1-9]') == $1)) || die "A process did not use the plugin."
  (($(device datagrams) == 0)) || die "A datagram queue pair carried traffic."
  ! grep -E 'UCX +(WARN|ERROR)' "$scratch/output" | grep -vE "${expected_log:-^$}" || die "UCX complained."
  (($(device reordered) > 0)) || die "The device reordered nothing."
}

reported() {
  sed -n "s/^$1: //p" "$scratch/output"
}

device() {
  counter "$scratch/counters" "$1"
}

rdma_bytes() {
  echo $(($(device read_bytes) + $(device write_bytes)))
}

show_output=yes
for wanted; do
  mapfile -t names < <(compgen -A function -- "$wanted" | grep -E '^(openmpi|openshmem|mpich|nixl|dask|recipes)_')
  ((${#names[@]} > 0)) || die "Unknown job '$wanted'; choose among openmpi, openshmem, mpich, nixl, dask and recipes."
  for name in "${names[@]}"; do
    check "$name on $PROFILE" "$name"
  done
done
summary
