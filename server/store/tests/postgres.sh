# Starts a private PostgreSQL server for a check. Source this file after start.sh.

need_apt postgresql pgbouncer
PG_BIN="$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)"
PG_HOME="$(mktemp -d)"
free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
PG_PORT="$(free_port)"
PG_URL="postgres://store:sesame@127.0.0.1:$PG_PORT/postgres"
# This role has no password, since a debug build is slow to hash one for each connection.
PG_TEST_URL="postgres://tests@127.0.0.1:$PG_PORT/postgres"

# PostgreSQL refuses to run as root.
AS_OWNER=
[ "$(id -u)" != 0 ] || AS_OWNER="runuser -u postgres --"
PG_CTL="cd / && $AS_OWNER $PG_BIN/pg_ctl --silent -D $PG_HOME/data -l $PG_HOME/log"

OTHER_PIDS=()
stop_others() {
  [ ${#OTHER_PIDS[@]} = 0 ] || kill "${OTHER_PIDS[@]}" || true
  OTHER_PIDS=()
}
trap 'stop_others; sh -c "$PG_CTL stop -m immediate" || true; rm -rf "$PG_HOME"; stop_store; rm -rf "$WORK"' EXIT

# The server accepts passwords, and TLS with a certificate for localhost signed by $PG_HOME/ca.pem.
start_postgres() {
  local key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1)
  (
    cd "$PG_HOME"
    echo sesame >password
    openssl req -x509 "${key[@]}" -subj /CN=authority -keyout ca.key -out ca.pem 2>/dev/null
    openssl req -x509 "${key[@]}" -subj /CN=database -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
      -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE 2>/dev/null
    [ -z "$AS_OWNER" ] || chown -R postgres .
    $AS_OWNER "$PG_BIN/initdb" --no-sync -D data -U store -A scram-sha-256 --pwfile password >/dev/null
    cat >>data/postgresql.conf <<END
listen_addresses = '127.0.0.1'
port = $PG_PORT
unix_socket_directories = ''
ssl = on
ssl_cert_file = '$PG_HOME/server.pem'
ssl_key_file = '$PG_HOME/server.key'
END
    sed -i '1i host all store 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust' data/pg_hba.conf
  )
  sh -c "$PG_CTL start"
  psql -q "$PG_URL" -c 'CREATE ROLE tests LOGIN SUPERUSER'
}

# Sets POOLED_URL.
start_pgbouncer() {
  local port
  port="$(free_port)"
  cat >"$PG_HOME/pgbouncer.ini" <<END
[databases]
postgres = host=127.0.0.1 port=$PG_PORT user=tests
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $port
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
ignore_startup_parameters = options
END
  /usr/sbin/pgbouncer ${AS_OWNER:+--user postgres} "$PG_HOME/pgbouncer.ini" 2>"$WORK/pgbouncer" &
  PGBOUNCER_PID=$!
  OTHER_PIDS+=($!)
  wait_for_line 'process up' "$WORK/pgbouncer"
  POOLED_URL="postgres://tests@127.0.0.1:$port/postgres"
}

# point_pgbouncer_at PORT: changes the database port without disconnecting PgBouncer's clients.
point_pgbouncer_at() {
  sed -i -E "/^postgres = / s/port=[0-9]+/port=$1/" "$PG_HOME/pgbouncer.ini"
  kill -HUP "$PGBOUNCER_PID"
}
