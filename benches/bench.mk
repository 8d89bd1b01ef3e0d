.PHONY: bench bench-report bench-guard bench-tools

srd_bench = $(with_valgrind) $(BUILT)/srd-bench
with_mpi = SRD_BENCH_MPI="$$(scripts/package.sh openmpi)"

# `make bench ROWS="main ucp-tag-3000-x7"` runs only some suites or rows. A `*` stays as typed.
export ROWS
bench: bench-tools
	set -f; $(with_mpi) $(srd_bench) run $$ROWS

# Measures everything, and rewrites the tables and the plot of docs/performance.md.
bench-report: bench-tools
	$(with_mpi) $(srd_bench) report docs/performance.md

test: bench-guard
bench-guard: all
	$(srd_bench) guard benches/budget.txt

bench-tools: all $(BUILT)/libefa_direct.so $(BUILT)/libloopback.so

# conda-forge's recent libfabric has no headers. The ABI is stable, so an older package's serve.
$(BUILT)/libefa_direct.so: benches/efa_direct.c | all
	library=$$(scripts/conda-env.sh fabric libfabric=2.6.0 rdma-core=65.0) && \
	headers=$$(scripts/conda-env.sh fabric-headers libfabric=1.15.2) && \
	$(CC) -O2 -g -Wall -Wextra -shared -fPIC -isystem "$$headers/include" $< -o $@ \
	    "$$library/lib/libfabric.so.1" -Wl,-rpath,"$$library/lib" -Wl,-rpath-link,"$$library/lib"

$(BUILT)/libloopback.so: scripts/loopback.c | all
	$(CC) -O2 -shared -fPIC $< -o $@
