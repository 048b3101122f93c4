# Helpers for checks that run the store with external tools. Source this file after .ci/tools.sh.

WORK="$(mktemp -d)"
STORE_PID=
trap 'stop_store; rm -rf "$WORK"' EXIT

# start_store [FLAG...]: serves $WORK/data, or uses the storage flag in STORAGE. Sets ADDRESS and STORE_PID.
start_store() {
  : >"$WORK/log"
  "$BIN/raincheck-store" --listen 127.0.0.1:0 --admin 127.0.0.1:0 "${STORAGE:---data-dir=$WORK/data}" "$@" 2>"$WORK/log" &
  STORE_PID=$!
  wait_for_line 'listening address=' "$WORK/log"
  ADDRESS="$(sed -n 's/.*listening address=\([^ ]*\).*/\1/p' "$WORK/log")"
}

# Fails unless the store drains and exits cleanly.
stop_store() {
  [ -n "$STORE_PID" ] || return 0
  local pid=$STORE_PID
  STORE_PID=
  kill "$pid"
  wait "$pid"
}

# wait_for_line PATTERN FILE
wait_for_line() {
  for _ in $(seq 600); do
    grep -qs "$1" "$2" && return
    sleep 0.05
  done
  cat "$2" >&2
  return 1
}

# expect TEXT COMMAND...: checks that the output of COMMAND contains TEXT, ignoring its exit status.
expect() {
  local text=$1 output
  shift
  output="$("$@" 2>&1)" || true
  [[ "$output" == *"$text"* ]] && return
  printf 'expected "%s" from %s, but got:\n%s\n' "$text" "$*" "$output" >&2
  return 1
}

now_millis() { date +%s%3N; }

# generate_python [FLAG...]: writes the store's Python modules to $WORK/python.
generate_python() {
  mkdir -p "$WORK/python"
  python -m grpc_tools.protoc -I proto --python_out="$WORK/python" --grpc_python_out="$WORK/python" "$@" \
    raincheck/store/v1/store.proto
}
