# shellcheck shell=bash
# Sourced by the other scripts: moves to the checkout, and names what has been built and installed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

built=$(realpath -m "${CARGO_TARGET_DIR:-target}/${CARGO_BUILD_TARGET:-}/release")
helpers=$built/helpers
deps=$(realpath -m "${SRD_DEPS:-.deps}")
export PATH=$built:$PATH SRD_DEPS=$deps

die() {
  echo "$*" >&2
  exit 1
}

# Prints a value that scripts/configure.sh chose.
configured() {
  sed -n "s/^$1 = '\(.*\)'\$/\1/p" .cargo/config.toml
}

# Makes $scratch, a directory that lasts as long as the script.
make_scratch() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
}

# Compiles a C file into a shared library and prints its path. Usage: c_library SOURCE [FLAG...]
c_library() {
  local library
  library=$helpers/lib$(basename "$1" .c).so
  mkdir -p "$helpers"
  cc -O2 -Wall -Wextra -Werror -shared -fPIC -o "$library.$$" "$@" && mv "$library.$$" "$library" && echo "$library"
}

# Prints one counter from the output of `ucx-srd run --counters`. Usage: counter FILE NAME
counter() {
  awk -v name="$2" '$1 == name { print $2; found = 1 } END { exit !found }' "$1"
}

passed=0
failed=0
show_output=no

# Runs a command as one test. Unless $show_output is yes, only a failure shows its output.
# Usage: check NAME COMMAND...
check() {
  local name=$1 start=$SECONDS status
  shift
  [[ $show_output == no ]] || printf '\n== %s\n' "$name"
  # Within `if` or `||` the subshell would ignore errexit.
  set +e
  (
    set -e
    "$@"
  ) 2>&1 | if [[ $show_output == no ]]; then cat >"$scratch/check.log"; else cat; fi
  status=$?
  set -e
  if ((status == 0)); then
    passed=$((passed + 1))
    echo "ok      $name ($((SECONDS - start)) s)"
  else
    failed=$((failed + 1))
    echo "FAILED  $name (exit status $status)"
    [[ $show_output == yes ]] || tail -n 60 "$scratch/check.log" | sed 's/^/        /'
  fi
}

summary() {
  echo "$passed passed, $failed failed"
  ((passed > 0 && failed == 0))
}
