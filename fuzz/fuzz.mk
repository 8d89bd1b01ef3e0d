.PHONY: fuzz

FUZZ_SECONDS ?= 60

# Needs cargo-fuzz and a nightly toolchain.
fuzz: .cargo/config.toml
	for target in address packet; do \
	    cargo +nightly fuzz run --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done
