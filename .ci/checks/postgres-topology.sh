#!/usr/bin/env bash
# Checks the store with a standby, with PgBouncer, after a point-in-time restore and on a read-only
# database.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
source server/store/tests/postgres.sh
start_postgres

run_cli() { "$BIN/raincheck-cli" --server "$ADDRESS" --timeout 30s "$@"; }
run_postgres_tool() { (cd "$PG_HOME" && $AS_OWNER "$PG_BIN/$1" "${@:2}"); }
copy_database() { run_postgres_tool pg_basebackup -d "$PG_URL" -c fast -N -D "$@"; }
wait_for_readiness() {
  local admin_address
  admin_address=$(sed -n 's/.*listening .*admin=//p' "$WORK/log")
  timeout 30 bash -c "until curl -s --noproxy '*' -w ' %{http_code}' $admin_address/readyz | grep -q ' $1\$'; do sleep 0.1; done"
}

echo "A database that is restored to an earlier point repeats no revision."
STORAGE="--postgres=$PG_URL" start_store
run_cli put kept '' >/dev/null
copy_database base
first_token=$(run_cli put lock first --if-revision 0)
sh -c "$PG_CTL stop -m immediate"
rm -r "$PG_HOME/data"
mv "$PG_HOME/base" "$PG_HOME/data"
sh -c "$PG_CTL start"
second_token=$(run_cli put lock second --if-revision 0)
((second_token > first_token))

echo "A read-only database fails the readiness check, with its cause in the log."
psql -q "$PG_URL" -c 'ALTER SYSTEM SET default_transaction_read_only = on' -c 'SELECT pg_reload_conf()' >/dev/null
wait_for_readiness 503
wait_for_line 'ERROR.*does not allow writes' "$WORK/log"
psql -q "$PG_URL" -c 'SET default_transaction_read_only = off' -c 'ALTER SYSTEM RESET ALL' \
  -c 'SELECT pg_reload_conf()' >/dev/null
wait_for_readiness 200
stop_store

echo "Behind PgBouncer, schemas separate stores and a dropped search_path is refused."
start_pgbouncer
for schema in first second; do
  STORAGE="--postgres=$POOLED_URL" start_store --postgres-schema "$schema"
  run_cli put key "$schema" --if-revision 0 >/dev/null
  stop_store
done
expect 'use --postgres-schema' timeout 30 "$BIN/raincheck-store" --listen 127.0.0.1:0 --admin 127.0.0.1:0 \
  --postgres "$POOLED_URL?options=-csearch_path%3Dfirst"

echo "A standby behind PgBouncer serves no read."
STORAGE="--postgres=$POOLED_URL" start_store
run_cli put colour stale >/dev/null
STANDBY_PORT=$(free_port)
copy_database standby
touch "$PG_HOME/standby/standby.signal"
run_postgres_tool pg_ctl --silent -D standby -l standby.log -o "-p $STANDBY_PORT" start
OTHER_PIDS+=("$(head -n 1 "$PG_HOME/standby/postmaster.pid")")
run_cli put colour current >/dev/null
point_pgbouncer_at "$STANDBY_PORT"
for _ in $(seq 20); do
  [[ "$("$BIN/raincheck-cli" --server "$ADDRESS" --timeout 100ms get colour 2>&1)" != stale ]]
done
wait_for_readiness 503
point_pgbouncer_at "$PG_PORT"
expect current run_cli get colour
stop_store

echo "A database's self-signed certificate works as sslrootcert."
openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost -addext subjectAltName=DNS:localhost \
  -keyout "$PG_HOME/server.key" -out "$PG_HOME/server.pem" 2>/dev/null
sh -c "$PG_CTL restart -m fast"
STORAGE="--postgres=${PG_URL/127.0.0.1/localhost}?sslrootcert=$PG_HOME/server.pem" start_store
expect current run_cli get colour
