# shellcheck shell=bash disable=SC2154
# The jobs of run.sh in which only some processes have the plugin. It sources this file and defines what it uses.

# Two ranks are on the built-in srd, and two have both. Only those two count entries of the plugin.
recipes_openmpi_rolling_upgrade() {
  build openmpi mpi_check mpi
  job 2 --builtin -- "${launch[@]}" host0,host1 -n 2 "$program" : \
    --host host2,host3 -n 2 env UCX_SRD_BUILTIN=keep ucx-srd run -- "$program"
  small_messages_were_sent_and_large_ones_not_copied
}

nixl_rolling_upgrade() {
  local payload
  with_nixl 2 nixl_rollout.py
  payload=$(reported "payload bytes")
  (($(rdma_bytes) >= payload && $(device send_bytes) < payload / 100)) || die "The transfers were not zero-copy."
}
