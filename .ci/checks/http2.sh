#!/usr/bin/env bash
# raincheck-http2 against a conformance suite and other encoders' HPACK data, and a stock Python
# client against a server on a Unix socket.
# HPACK_TEST_CASES names a copy of HTTP/2 Japan Community's hpack-test-case.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
need_pip grpcio grpcio-tools
[ -x "$TOOLS/cargo/bin/httpwg" ] ||
  CARGO_PROFILE_DEV_DEBUG=false cargo install --quiet --debug --root "$TOOLS/cargo" httpwg-cli

"$BIN/examples/echo" >"$WORK/echo-address" &
echo_pid=$!
trap 'kill "$echo_pid"; stop_store; rm -rf "$WORK"' EXIT
wait_for_line : "$WORK/echo-address"
"$TOOLS/cargo/bin/httpwg" --address "$(<"$WORK/echo-address")" --connect-timeout 30000 --frame-timeout 30000 \
  >"$WORK/conformance" 2>&1 || { grep -A 3 'Test failed' "$WORK/conformance" >&2; exit 1; }
grep Passed "$WORK/conformance"

echo "Python sends the socket's path as :authority."
"$BIN/raincheck-store" --listen "unix:$WORK/socket" --admin off --data-dir "$WORK/data" 2>"$WORK/log" &
STORE_PID=$!
generate_python
PYTHONPATH="$WORK/python" expect 'hello from Python' python client/python/example.py "unix:$WORK/socket"

HPACK_TEST_CASES=${HPACK_TEST_CASES:-../shared/hpack-test-case}
if [ ! -d "$HPACK_TEST_CASES" ]; then
  echo "NOT RUN: the HPACK data test, since there is no $HPACK_TEST_CASES." >&2
  exit 0
fi
HPACK_TEST_CASES=$(realpath "$HPACK_TEST_CASES") \
  cargo test --quiet --workspace --lib decoder_reads_blocks_of_other_encoders -- --ignored --nocapture | grep '^decoded '
