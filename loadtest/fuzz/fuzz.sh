#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...]: runs libFuzzer on each target, by default all, for that long.
# Findings and corpora are kept in target/fuzz.
set -euo pipefail

# As cargo's wrapper for this workspace's own crates, it adds coverage to them alone.
if [ -n "${CARGO_CRATE_NAME:-}" ]; then
  [[ $CARGO_CRATE_NAME != build_script_* ]] || exec "$@"
  exec "$@" -C passes=sancov-module \
    -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
elif [[ ${1:-} = *rustc ]]; then
  exec "$@"
fi

seconds=${1:?usage: fuzz.sh SECONDS [TARGET...]}
shift
self=$(realpath "$0")
cd "$(dirname "$self")/../.."
RUSTC_WORKSPACE_WRAPPER=$self cargo build --workspace --bin raincheck-fuzz --features libfuzzer
targets=${*:-$(target/debug/raincheck-fuzz)}
for TARGET in $targets; do
  export TARGET CORPUS=target/fuzz/$TARGET
  mkdir -p "$CORPUS"
  target/debug/raincheck-fuzz "$CORPUS" -max_total_time="$seconds" -timeout=40 -artifact_prefix="$CORPUS-" \
    2>"$CORPUS.log" || failed=1
  echo "$TARGET: $(grep -E -A 3 'panicked|ERROR' "$CORPUS.log" || grep DONE "$CORPUS.log")"
done
exit "${failed:-0}"
