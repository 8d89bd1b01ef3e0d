#!/usr/bin/env bash
# Checks the format and the lints of all Rust, shell, Python and workflows in the checkout.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

sources() {
  find . -name '.?*' -prune -o -name target -prune -o -name dist -prune -o -name "$1" -print
}

tools=$(scripts/package.sh lint)/bin
actionlint=$(scripts/package.sh actionlint)/bin/actionlint
mapfile -t shell < <(sources '*.sh')
mapfile -t python < <(sources '*.py')

set -x
cargo fmt --all --check
"$tools/shellcheck" --external-sources .ci/run "${shell[@]}"
"$actionlint" -shellcheck "$tools/shellcheck" .github/workflows/*.yml
"$tools/ruff" format --no-cache --line-length 110 --check "${python[@]}"
"$tools/ruff" check --no-cache --line-length 110 "${python[@]}"
"$tools/mypy" --strict --ignore-missing-imports --cache-dir "$helpers/mypy" "${python[@]}"
cargo clippy --release --workspace --all-targets -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --release --workspace --no-deps --document-private-items

# The fuzzers have a workspace of their own. Nothing is linked, so libFuzzer need not be built.
cargo fmt --manifest-path tests/fuzz/Cargo.toml --check
cp Cargo.lock tests/fuzz/
CUSTOM_LIBFUZZER_PATH=$helpers/libfuzzer.a \
  cargo clippy --release --manifest-path tests/fuzz/Cargo.toml --target-dir "$built/.." -- -D warnings
