#!/usr/bin/env bash
# Runs real clients on the software device, with srd as the only transport and reordering on.
# Usage: tests/clients/run.sh (openmpi | mpich | nixl)...
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/../../scripts/common.sh"

RANKS=4
make_scratch
[[ $helpers != *[\ :]* ]] || die "LD_PRELOAD cannot hold this path; move the checkout to one without a space or colon."
loopback=$(c_library scripts/loopback.c)
probe=$(c_library tests/clients/probe.c -isystem "$(configured SRD_UCX_PREFIX)/include" -ldl)

# Runs a job, and fails unless each of its processes sent through this plugin.
job() {
  UCX_TLS=srd UCX_VFS_ENABLE=y LD_PRELOAD=$loopback TMPDIR=$scratch \
    ucx-srd run --sim --hosts $RANKS --seed 1 --counters="$scratch/counters" -- \
    timeout --kill-after 10 900 "$@" </dev/null 2>&1 | tee "$scratch/output"
  echo "Device counters:"
  grep -E '^(wqes|inline_wqes|reordered|errors|(send|read|write)_bytes) ' "$scratch/counters" | sed 's/^/  /'

  (($(reported "plugin WQEs of the least busy process") > 0)) || die "A process did not use the plugin."
  ! grep -E 'UCX +(WARN|ERROR)' "$scratch/output" || die "UCX complained."
  (($(device reordered) > 0)) || die "The device reordered nothing."
}

reported() {
  sed -n "s/^$1: //p" "$scratch/output"
}

device() {
  counter "$scratch/counters" "$1"
}

# Runs mpi_check with each rank on a host of its own. Usage: mpi PACKAGE LAUNCHER_OPTION...
mpi() {
  local prefix program=$helpers/mpi_check_$1 ranks=() host
  prefix=$(scripts/package.sh "$1")
  shift
  cc -O2 -Wall -Wextra -Werror -o "$program" tests/clients/mpi_check.c "$probe" \
    -isystem "$prefix/include" -L "$prefix/lib" -lmpi -Wl,-rpath,"$prefix/lib" -Wl,--allow-shlib-undefined
  for ((host = 0; host < RANKS; host++)); do
    ranks+=(: -n 1 env "EFA_SIM_HOST=$host" "$program")
  done
  job "$prefix/bin/mpiexec" "$@" "${ranks[@]:1}"
  (($(device read_bytes) + $(device write_bytes) > $(device send_bytes) / 4)) || die "Large messages were copied."
}

openmpi() {
  mpi openmpi --allow-run-as-root --oversubscribe --bind-to none --host localhost:$RANKS \
    --mca btl self --mca coll ^sm,han --mca mpi_yield_when_idle 1
}

mpich() {
  MPIR_CVAR_NOLOCAL=1 mpi mpich -launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1
}

# The wheel has no libefa, and takes the machine's.
nixl() {
  local python wheel payload
  python=$(scripts/package.sh python)
  wheel=$(scripts/package.sh nixl)
  LD_LIBRARY_PATH=$(scripts/package.sh rdma-core 65.0) PYTHONPATH=$wheel NIXL_LOG_LEVEL=WARN \
    job "$python/bin/python" -B tests/clients/nixl_check.py "$probe" "$@"
  payload=$(reported "payload bytes")
  (($(device read_bytes) + $(device write_bytes) >= payload && $(device send_bytes) < payload / 100)) ||
    die "The transfers were not zero-copy."
}

show_output=yes
for client; do
  case $client in
    openmpi) check "Open MPI, $RANKS ranks" openmpi ;;
    mpich) check "MPICH, $RANKS ranks" mpich ;;
    nixl)
      check "NIXL" nixl
      check "NIXL with its progress thread" nixl --progress-thread
      NIXL_UCX_SGL_ENABLE=1 check "NIXL with scatter-gather lists" nixl
      ;;
    *) die "Unknown client '$client'; choose among openmpi, mpich and nixl." ;;
  esac
done
summary
