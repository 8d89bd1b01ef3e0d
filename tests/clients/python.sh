# shellcheck shell=bash disable=SC2154
# The NIXL and Dask jobs of run.sh, which sources this file and defines what it uses.
# Their wheels bring a UCX but no libefa, and take the machine's.

# Usage: with_nixl PROCESSES SCRIPT [OPTION...]
with_nixl() {
  local python wheel
  python=$(scripts/package.sh python)
  wheel=$(scripts/package.sh nixl)
  LD_LIBRARY_PATH=$(scripts/package.sh rdma-core 65.0) PYTHONPATH=$wheel NIXL_LOG_LEVEL=WARN \
    job "$1" -- "$python/bin/python" -B "tests/clients/$2" "$probe" "${@:3}"
}

scattered_transfers() {
  local payload
  with_nixl 2 nixl_check.py "$@"
  payload=$(reported "payload bytes")
  (($(rdma_bytes) >= payload && $(device send_bytes) < payload / 100)) || die "The transfers were not zero-copy."
}

nixl_transfers() {
  scattered_transfers
}

nixl_progress_thread() {
  scattered_transfers --progress-thread
}

nixl_scatter_gather_lists() {
  NIXL_UCX_SGL_ENABLE=1 scattered_transfers
}

nixl_restarted_agents() {
  expected_log='srd: .* the endpoint from .* failed' with_nixl 3 nixl_restart.py
  ! sed '1,/killed before any transfer/d' "$scratch/output" | grep 'security group' ||
    die "The network was blamed for a peer that had answered."
}

dask_shuffle() {
  local environment
  environment=$(scripts/package.sh dask)
  # UCXX sets a variable that UCX reads only where there is a GPU.
  LD_LIBRARY_PATH=$(scripts/package.sh rdma-core 65.0) expected_log='UCX_MEMTYPE_CACHE|UCX_WARN_UNUSED_ENV_VARS' \
    job 4 -- "$environment/bin/python" -B tests/clients/dask_check.py "$probe"
  (($(rdma_bytes) >= $(reported "shuffled bytes"))) || die "The shuffle did not go by RDMA."
}
