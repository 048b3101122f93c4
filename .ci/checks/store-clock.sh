#!/usr/bin/env bash
# A wall-clock step on the store or its database must not expire a lease or an idempotency record.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
source server/store/tests/postgres.sh
need_apt libfaketime
need_conda grpcurl

run_cli() { "$BIN/raincheck-cli" --server "$ADDRESS" --timeout 30s "$@"; }
put_lease() {
  grpcurl -plaintext -d "{\"key\": \"$1\", \"value\": \"bWU=\", \"ttl_millis\": $2}" "$ADDRESS" \
    raincheck.store.v1.StoreService/Put >/dev/null
}
set_clock_offset() { echo "$1" >"$PG_HOME/offset.new" && mv "$PG_HOME/offset.new" "$PG_HOME/offset"; }
with_fake_clock() {
  LD_PRELOAD="$(echo /usr/lib/*/faketime/libfaketime.so.1)" FAKETIME_TIMESTAMP_FILE="$PG_HOME/offset" \
    FAKETIME_NO_CACHE=1 DONT_FAKE_MONOTONIC=1 "$@"
}
assert_nothing_expired() {
  [ "$(run_cli get lease)" = me ]
  [ "$(run_cli increment counter --idempotency-key once)" = 1 ]
}

# check_clock_steps START_COMMAND...
check_clock_steps() {
  "$@"
  put_lease lease 3600000
  for offset in +0 +3h -3h +3h; do
    set_clock_offset "$offset"
    assert_nothing_expired
    # The expiry of this lease shows that time advances, and that maintenance has run since the step.
    put_lease short 1500
    timeout 30 bash -c "while '$BIN/raincheck-cli' --server $ADDRESS get short >/dev/null 2>&1; do sleep 0.1; done"
  done
  assert_nothing_expired
  stop_store
  # The step is not counted as downtime. The first revision shows that the clock is ahead.
  "$@"
  assert_nothing_expired
  (($(run_cli put new '') / 1000 > $(now_millis) + 3600000))
  stop_store
  set_clock_offset +0
}

set_clock_offset +0
check_clock_steps with_fake_clock start_store
with_fake_clock start_postgres
STORAGE="--postgres=$PG_TEST_URL" check_clock_steps start_store
