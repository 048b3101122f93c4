#!/usr/bin/env bash
# The store on a real PostgreSQL: the behaviour suite, replicas, outages, TLS and a move from fjall.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
source server/store/tests/postgres.sh
start_postgres

cli() { "$BIN/raincheck-cli" --server "$ADDRESS" --timeout 30s "$@"; }

echo "A store moves from fjall to PostgreSQL."
start_store
cli put config/colour green
revision=$(cli put other value)
expect "exported 1 keys at revision $revision" cli export "$WORK/backup" --prefix config/
cli export - >"$WORK/backup"
stop_store
cp "$WORK/backup" "$WORK/backup-copy"
expect 'raincheck-cli: ' "$BIN/raincheck-cli" --server "$ADDRESS" --timeout 200ms export "$WORK/backup"
cmp "$WORK/backup" "$WORK/backup-copy"
verified_url="${PG_URL/127.0.0.1/localhost}?sslmode=verify-full&sslrootcert=$PG_HOME/ca.pem"
expect 'restored 2 keys' "$BIN/raincheck-store" restore "$WORK/backup" --postgres "$verified_url"
STORAGE="--postgres=$verified_url" start_store
expect green cli get config/colour
encrypted=$(psql "$PG_URL" -Atc "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid)
  WHERE application_name = 'raincheck-store'")
test "$encrypted" = t
stop_store

echo "A database with the wrong host name, certificate authority or password is refused."
restore_to() { "$BIN/raincheck-store" restore "$WORK/backup" --postgres "$1"; }
expect 'not valid for name' restore_to "${verified_url/localhost/127.0.0.1}"
expect UnknownIssuer restore_to "${verified_url%&*}"
PGSSLMODE=verify-full expect UnknownIssuer restore_to "${verified_url%\?*}"
expect 'password authentication failed' restore_to "${verified_url/sesame/wrong}"

echo "libpq's variables and password file supply the parameters that the URL omits."
(umask 077 && echo "localhost:$PG_PORT:*:store:sesame" >"$WORK/pgpass")
PGHOST=localhost PGPORT=$PG_PORT PGUSER=store PGDATABASE=postgres PGPASSFILE="$WORK/pgpass" \
  PGSSLMODE=verify-full PGSSLROOTCERT="$PG_HOME/ca.pem" expect 'already holds keys' restore_to postgres://

echo "Two replicas share two connections through PgBouncer in transaction mode."
start_pgbouncer
STORAGE="--postgres=$POOLED_URL" start_store
first_address=$ADDRESS
OTHER_PIDS+=("$STORE_PID")
STORAGE="--postgres=$POOLED_URL" start_store
ADDRESS=$first_address cli wait done --revision 0 --max-wait 60s >"$WORK/wait-output" &
wait_pid=$!
seq 20 | xargs -P 10 -I{} "$BIN/raincheck-cli" --server "$first_address,$ADDRESS" --timeout 30s increment n >/dev/null
cli put done "after $(cli get n)"
wait "$wait_pid"
expect 'after 20' cat "$WORK/wait-output"
expect 'exported 4 keys' cli export "$WORK/backup"
stop_store
stop_others

export RAINCHECK_TEST_POSTGRES="$PG_TEST_URL" RAINCHECK_TEST_POSTGRES_RESTART="$PG_CTL restart -m immediate"
# Except for histories, the skipped modules use only the embedded engine. `::` makes a filter match only a module.
cargo test --workspace --test store -- --include-ignored --skip histories:: --skip crashes:: --skip journal:: \
  --skip start_up:: --skip corruption:: --skip data_directory:: --skip disk_usage::
# This test runs separately, since it crashes the database.
cargo test --workspace --test store -- --ignored histories --nocapture 2>&1 | tee "$WORK/histories" | tail -n 8
grep -q 'operations, ' "$WORK/histories"
