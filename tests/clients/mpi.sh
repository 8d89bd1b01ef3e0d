# shellcheck shell=bash disable=SC2154
# The MPI and OpenSHMEM jobs of run.sh, which sources this file and defines what it uses.

# Builds a job against a package, and sets $prefix, $program and $launch. Usage: build PACKAGE SOURCE LIBRARY
build() {
  prefix=$(scripts/package.sh "$1")
  program=$helpers/$2_$1
  cc -O2 -Wall -Wextra -Werror -pthread -o "$program" "tests/clients/$2.c" tests/clients/job.c "$probe" \
    -isystem "$prefix/include" -L "$prefix/lib" "-l$3" -Wl,-rpath,"$prefix/lib" -Wl,--allow-shlib-undefined
  launch=("$prefix/bin/mpirun" --allow-run-as-root --host)
}

# Shared memory between hosts would take the small messages, and leave the large ones to the NIC.
small_messages_were_sent_and_large_ones_not_copied() {
  (($(device send_bytes) > 1000000)) || die "Small messages did not go through the NIC."
  (($(rdma_bytes) > $(device send_bytes) / 4)) || die "Large messages were copied."
}

openmpi_every_call() {
  build openmpi mpi_check mpi
  job 4 -- "${launch[@]}" host0,host1,host2,host3 "$program"
  small_messages_were_sent_and_large_ones_not_copied
}

openmpi_passive_targets() {
  build openmpi mpi_passive mpi
  job 4 -- "${launch[@]}" host0:2,host1:2 "$program" ${PART:+"$PART"}
}

openmpi_bursts() {
  build openmpi mpi_bursts mpi
  job 2 -- "${launch[@]}" host0,host1 "$program"
  # Each pause of the sender starts an entry, so the bound leaves room for a busy machine.
  awk '/^entries per 1000/ { rows++; over += $NF > 400 } END { exit rows != 6 || over }' "$scratch/output" ||
    die "Bursts did not share entries."
  UCX_SRD_JOIN=n job 2 -- "${launch[@]}" host0,host1 "$program"
  (($(reported "entries per 1000 MPI_Isend in windows of 64") >= 1000)) || die "UCX_SRD_JOIN=n did not stop that."
}

# The ranks get the plugin from `ucx-srd env` alone, and then from a copy of its output that names no file.
openmpi_required_plugin() {
  build openmpi mpi_bursts mpi
  ucx-srd env --require | sed "s/^export LD_PRELOAD=/&\$LD_PRELOAD:/" >"$scratch/settings"
  # shellcheck disable=SC2016
  local command=(--builtin -- "${launch[@]}" "host0,host1" sh -c '. "$0"; exec "$1"' "$scratch/settings" "$program")
  job 2 "${command[@]}"
  sed -i 's/libuct_srd.so/missing.so/' "$scratch/settings"
  ! on_fabric "${command[@]}" >/dev/null || die "The job ran without the plugin."
  grep -m 1 'Destination is unreachable' "$scratch/output" || die "It failed otherwise: $(<"$scratch/output")"
}

# As on a cluster: each rank is wrapped, shares its host with another, and has four NICs.
cluster() {
  job 4 --builtin --nics 4 -- "$@" ucx-srd run -- "$program"
  small_messages_were_sent_and_large_ones_not_copied
}

openshmem_every_call() {
  build openmpi shmem_check oshmem
  job 4 -- "$prefix/bin/oshrun" --allow-run-as-root --host host0:2,host1:2 "$program"
}

mpich_every_call() {
  build mpich mpi_check mpi
  job 4 -- "$prefix/bin/mpiexec" -hosts host0,host1,host2,host3 -n 4 "$program"
  small_messages_were_sent_and_large_ones_not_copied
}

mpich_wrapped_ranks() {
  build mpich mpi_check mpi
  cluster "$prefix/bin/mpiexec" -hosts host0:2,host1:2 -n 4
}

recipes_openmpi_wrapped_ranks() {
  build openmpi mpi_check mpi
  cluster "${launch[@]}" host0:2,host1:2
}

recipes_openmpi_on_srd_alone() {
  UCX_TLS=srd openmpi_every_call
}
