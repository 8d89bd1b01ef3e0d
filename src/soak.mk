.PHONY: soak

SEEDS ?= 20000

# The protocol's simulation, with many more seeds than `make test` gives it.
soak: .cargo/config.toml
	SRD_SEEDS=$(SEEDS) cargo test --release --lib -p uct-srd every_fault_at_once -- --nocapture
