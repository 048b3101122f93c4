#!/usr/bin/env bash
# grpcurl and Python use the store, and its responses depend on the real fdatasync system call.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
need_apt strace
need_conda grpcurl
need_pip grpcio grpcio-tools

call() { grpcurl -plaintext -max-time 30 -d "$2" "$ADDRESS" "raincheck.store.v1.StoreService/$1"; }

# inject_sync_fault RULE: makes strace delay or fail the store's syncs, until `stop_sync_fault`.
inject_sync_fault() {
  : >"$WORK/strace"
  strace -f -p "$STORE_PID" -o /dev/null -e trace=fdatasync -e "inject=fdatasync:$1" 2>"$WORK/strace" &
  TRACER=$!
  wait_for_line attached "$WORK/strace"
}
stop_sync_fault() { kill "$TRACER"; wait "$TRACER" || true; }

start_store
expect revision call Put '{"key": "colour", "value": "Z3JlZW4="}'
expect '"value": "Z3JlZW4="' call Get '{"key": "colour"}'
generate_python
PYTHONPATH="$WORK/python" expect 'hello from Python' python client/python/example.py "$ADDRESS"

echo "A slow sync delays the response."
inject_sync_fault delay_exit=1s
start_millis=$(now_millis)
expect revision call Put '{"key": "slow"}'
(($(now_millis) - start_millis >= 1000))
stop_sync_fault

echo "A failed sync returns an error, and the store exits so that its supervisor restarts it."
inject_sync_fault error=EIO
expect 'Code: Unknown' call Put '{"key": "unknown-outcome"}'
wait "$STORE_PID" && exit 1
STORE_PID=
wait "$TRACER" || true
expect 'raincheck-store: the store could not write its data: Input/output error' tail -n 1 "$WORK/log"

echo "A restart recovers."
start_store
expect '"value": "Z3JlZW4="' call Get '{"key": "colour"}'
expect revision call Put '{"key": "again"}'
stop_store

RAINCHECK_TEST_INCREMENTS=100000 cargo test --workspace --test store increments_count_exactly_once -- --nocapture 2>&1 |
  tee "$WORK/increments" | tail -n 20
grep '^100000 increments took' "$WORK/increments"
