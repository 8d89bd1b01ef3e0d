PREFIX ?= /usr/local
DESTDIR ?=
DIST := dist
export PREFIX DESTDIR DIST

BUILT := $(or $(CARGO_TARGET_DIR),target)/$(CARGO_BUILD_TARGET:%=%/)release
CONFIGURED := .cargo/config.toml
SEEDS ?= 20000
FUZZ_SECONDS ?= 60

with_valgrind = PATH="$$PATH:$$(command -v valgrind >/dev/null || scripts/conda-env.sh valgrind valgrind=3.27.1)/bin"
with_mpi = SRD_BENCH_MPI="$$(scripts/package.sh openmpi)"
srd_bench = $(with_valgrind) $(BUILT)/srd-bench

define link_plugin_names
	@ln -sf libuct_srd.so "$(BUILT)/libuct_srd.so.0"
	@ln -sf libuct_srd.so "$(BUILT)/libuct_srd.so.0.0.0"
endef

# Each step uses every core, and some spin.
.NOTPARALLEL:
.PHONY: $(shell sed -n 's/^\([a-z0-9-]*\):.*/\1/p' Makefile)

## Use

all: $(CONFIGURED) ## Build the plugin, the software device and ucx-srd
	cargo build --release -p uct-srd -p efa-sim -p ucx-srd
	$(link_plugin_names)

demo: all ## Run ucx_perftest between two processes, on an EFA or on the software device
	@scripts/demo.sh

install: all ## Install under PREFIX (default /usr/local), staged in DESTDIR if that is set
	scripts/install.sh "$$DESTDIR$$PREFIX"

uninstall: ## Remove that again, given the same PREFIX and DESTDIR
	scripts/install.sh --remove "$$DESTDIR$$PREFIX"

wheel: ARCH = $(sort $(shell uname -m) aarch64)
wheel: ## Build manylinux_2_28 wheels into dist/, for this machine and for aarch64, or for ARCH
	python=$$(scripts/package.sh python)/bin/python && for arch in $(ARCH); do \
	    SRD_ARCH=$$arch "$$python" -m pip wheel --verbose --no-deps --wheel-dir "$$DIST" . || exit; \
	done

dist: ARCH = $(shell uname -m)
dist: ## Pack a relocatable tarball for glibc 2.28 into dist/, for this machine or for ARCH
	scripts/dist.sh $(ARCH)

clean: ## Remove what has been built
	cargo clean
	rm -rf dist

help: ## List these targets
	@awk -F ':.*## ' '/^## / { print "\n" substr($$0, 4) } /^[a-z].*:.*## / { printf "  %-16s %s\n", $$1, $$2 }' Makefile

$(CONFIGURED): scripts/configure.sh
	scripts/configure.sh

# The tools and tests too, in one run of Cargo so that they share the features of every dependency.
everything: $(CONFIGURED)
	cargo build --release --all-targets
	$(link_plugin_names)

## Test

check: $(CONFIGURED) ## The quick check before a commit: format, clippy, and the tests that need no UCX
	cargo fmt --all --check
	cargo clippy --release --workspace --all-targets -- -D warnings
	SRD_SEEDS=100 cargo test --lib -p uct-srd -p uct-abi -p efa-io

test: lint test-unit test-cargo test-harsh bench-guard test-clients gtest-quick test-demo compat-corners test-install ## All that CI runs

lint: $(CONFIGURED) ## Check the format, lints and API docs of all Rust, shell and Python
	scripts/lint.sh

# Not a release build, so that debug assertions and overflow checks are on.
test-unit: $(CONFIGURED)
	cargo test --lib -p uct-srd -p uct-abi -p efa-io

test-cargo: everything
	$(if $(word 2,$(CURDIR)),$(error LD_PRELOAD cannot hold this path; move the checkout to one without a space))
	cargo test --release --no-fail-fast -- --skip proto::

test-harsh: everything
	SRD_TEST_HARSH=1 cargo test --release --test srd -- applications:: failure:: rma:: teardown:: unkind::

test-clients: everything
	tests/clients/run.sh openmpi openshmem

test-demo: everything
	scripts/demo.sh

test-install: everything
	tests/install.sh

clients: everything ## Run Open MPI, OpenSHMEM, MPICH, NIXL and Dask, on a kind NIC and a harsh one
	for profile in v3 harsh; do \
	    PROFILE=$$profile tests/clients/run.sh openmpi openshmem mpich nixl dask recipes || exit; \
	done

harsh: gtest-build ## Run the integration tests and the quick gtest on the least kind NIC
	SRD_TEST_HARSH=1 cargo test --release --test srd
	$(MAKE) gtest-quick ARGS='--profile harsh'

compat: everything aarch64 ## Run every supported UCX and rdma-core
	tests/releases/compat.sh

compat-corners: everything
	tests/releases/compat.sh --corners

aarch64: $(CONFIGURED) ## Build the wheel for Arm, and run it and the ring tests under qemu
	tests/releases/aarch64.sh

gtest: export FILTER ?= srd/*
gtest: gtest-build ## Run UCX's own suite; FILTER='srd/test_md*' narrows it
	@$(BUILT)/gtest-bridge $(ARGS) -- "$$FILTER"

gtest-quick: gtest-build
	$(BUILT)/gtest-bridge --quick --timeout 240 $(ARGS)

gtest-build: everything
	gtest-bridge/host/build.sh
	$(BUILT)/gtest-bridge --check-layouts .deps/gtest/tree

soak: $(CONFIGURED) ## Run the protocol's simulation with SEEDS seeds (default 20000)
	SRD_SEEDS=$(SEEDS) cargo test --lib -p uct-srd every_fault_at_once -- --nocapture

memcheck: everything ## Run the integration tests under valgrind; FILTER selects by name
	$(with_valgrind) SRD_TEST_VALGRIND=1 cargo test --release --test srd -- $(FILTER)

fuzz: $(CONFIGURED) ## Fuzz the address and packet parsers; needs cargo-fuzz and a nightly toolchain
	for target in address packet; do \
	    cargo +nightly fuzz run --fuzz-dir tests/fuzz --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

## Measure

# A `*` in ROWS stays as typed.
export ROWS
bench: bench-tools ## Run the benchmark; ROWS="main ucp-tag-3000-x7" selects suites or rows
	set -f; $(with_mpi) $(srd_bench) run $$ROWS

bench-report: bench-tools ## Measure again, and rewrite the figures of docs/performance.md and the README
	$(with_mpi) $(srd_bench) report docs/performance.md README.md

bench-guard: everything ## Fail if the plugin's instruction counts exceed their budget
	$(srd_bench) guard crates/bench/budget.txt

bench-budget: everything ## Rewrite that budget with the present counts
	$(srd_bench) guard --rewrite crates/bench/budget.txt

bench-tools: everything $(BUILT)/libfabric_columns.so $(BUILT)/libloopback.so

# conda-forge's recent libfabric has no headers. The ABI is stable, so an older package's serve.
$(BUILT)/libfabric_columns.so: $(wildcard crates/bench/libfabric/*) | everything
	library=$$(scripts/conda-env.sh fabric libfabric=2.6.0 rdma-core=65.0) && \
	headers=$$(scripts/conda-env.sh fabric-headers libfabric=1.15.2) && \
	$(CC) -O2 -g -Wall -Wextra -shared -fPIC -isystem "$$headers/include" $(filter %.c,$^) -o $@ \
	    "$$library/lib/libfabric.so.1" -Wl,-rpath,"$$library/lib" -Wl,-rpath-link,"$$library/lib"

$(BUILT)/libloopback.so: scripts/loopback.c | everything
	$(CC) -O2 -shared -fPIC $< -o $@
