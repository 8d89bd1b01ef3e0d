PREFIX ?= /usr/local
DESTDIR ?=
export PREFIX DESTDIR

BUILT := $(or $(CARGO_TARGET_DIR),target)/release

with_valgrind = PATH="$$PATH:$$(command -v valgrind >/dev/null || scripts/conda-env.sh valgrind valgrind=3.27.1)/bin"

# Each step uses every core, and some spin.
.NOTPARALLEL:
.PHONY: all demo install dist clean lint test test-cargo test-install compat compat-corners aarch64

all: .cargo/config.toml
	cargo build --release $(BUILD_FLAGS)
	@ln -sf libuct_srd.so "$(BUILT)/libuct_srd.so.0"
	@ln -sf libuct_srd.so "$(BUILT)/libuct_srd.so.0.0.0"

.cargo/config.toml: scripts/configure.sh
	scripts/configure.sh

demo: all
	@scripts/demo.sh

install: all
	scripts/install.sh "$$DESTDIR$$PREFIX"

dist: all
	scripts/dist.sh

clean:
	cargo clean
	rm -rf dist

lint: .cargo/config.toml
	scripts/lint.sh

# The other parts add theirs in their own .mk files. Building the tests with the product gives
# both the same features of every dependency, so that nothing is compiled twice.
test: BUILD_FLAGS = --all-targets
test: lint test-cargo demo compat-corners test-install

test-cargo: all
	$(if $(word 2,$(CURDIR)),$(error LD_PRELOAD cannot hold this path; move the checkout to one without a space))
	cargo test --release --no-fail-fast

test-install: all
	scripts/test-install.sh

compat: all aarch64
	scripts/compat.sh

compat-corners: all
	scripts/compat.sh --corners

aarch64: .cargo/config.toml
	scripts/aarch64.sh

-include */*.mk
