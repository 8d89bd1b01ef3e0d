.PHONY: all lint test clean

all: .cargo/config.toml
	cargo build --release

.cargo/config.toml: scripts/configure.sh
	scripts/configure.sh

lint: .cargo/config.toml
	cargo fmt --all --check
	cargo clippy --release --all-targets -- -D warnings
	shellcheck .ci/run scripts/*.sh

test: all lint
	cargo test --release

clean:
	cargo clean

-include */*.mk
