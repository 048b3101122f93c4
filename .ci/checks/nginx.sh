#!/usr/bin/env bash
# The channel and the load tester trust the store's refusals through nginx's grpc_pass.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
need_apt jq nginx
trap 'stop_nginx; stop_store; rm -rf "$WORK"' EXIT
PROXY="unix:$WORK/nginx.socket"
NGINX_PID=

start_nginx() {
  cat >"$WORK/nginx.conf" <<CONF
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path temp;
  fastcgi_temp_path temp;
  proxy_temp_path temp;
  scgi_temp_path temp;
  uwsgi_temp_path temp;
  server {
    listen $PROXY http2;
    location / { grpc_pass grpc://$ADDRESS; }
  }
}
CONF
  /usr/sbin/nginx -e stderr -p "$WORK" -c nginx.conf &
  NGINX_PID=$!
  # nginx writes this file after it has bound its socket.
  wait_for_line . "$WORK/nginx.pid"
}

stop_nginx() {
  [ -n "$NGINX_PID" ] || return 0
  kill "$NGINX_PID"
  wait "$NGINX_PID"
  NGINX_PID=
}

echo "-- The channel reports that a refused write did not execute."
start_store --quota rate=1/h
start_nginx
"$BIN/raincheck-cli" --server "$PROXY" --timeout 30s put key first
expect 'was not made' "$BIN/raincheck-cli" --server "$PROXY" --timeout 3s put key second
stop_nginx
stop_store

echo "-- The load tester retries refused writes that have no idempotency key, and each applies once."
start_store --quota rate=5/s,burst=1,method=raincheck.store.v1.StoreService/Increment
start_nginx
"$BIN/raincheck-load" "$PROXY" --proto proto/raincheck/store/v1/store.proto \
  --call raincheck.store.v1.StoreService/Increment --data '{"key": "count", "delta": 1}' \
  -n 5 -c 5 --timeout 30s --retries 100 --retry-on RESOURCE_EXHAUSTED --max-lag 1h \
  --json "$WORK/report.json" >/dev/null
jq -e '.calls.ok == 5 and .attempts.refused > 0 and .attempts.refused == .attempts.retries' "$WORK/report.json"
[ "$("$BIN/raincheck-cli" --server "$PROXY" get count)" = 5 ]
