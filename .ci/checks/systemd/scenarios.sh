#!/usr/bin/env bash
# Installs the store as docs/operations.md describes, and then restarts, kills, freezes and restores it.
set -euo pipefail
trap 'echo "failed: $BASH_COMMAND"; journalctl --no-pager -n 30 -u raincheck-store' ERR

wait_until() {
  for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
  "$@"
}
run_cli() { raincheck-cli --token-file /etc/raincheck/token --timeout 60s "$@"; }
get_server_pid() { systemctl show --value -p MainPID raincheck-store; }
has_logged() { journalctl -u raincheck-store | grep "$1"; }

# Runs the documented commands, with the debug binaries in place of a release build.
mkdir -p /usr/local/bin
sed -n '/^## One machine/,/^```$/s/^sudo //p' docs/operations.md | sed 's#target/release#/built#' | bash -ex
printf '#!/bin/sh\necho "$*" >>/out/alerts\n' >/etc/raincheck/alert
chmod +x /etc/raincheck/alert

echo "-- The store serves from inside its sandbox."
run_cli put greeting hello
status=$(cat "/proc/$(get_server_pid)/status")
for line in 'Uid:.[1-9]' 'NoNewPrivs:.1' 'Seccomp:.2' 'CapEff:.0*$'; do grep "^$line" <<<"$status"; done
grep -E '^(\S+ ){4}/ ro,' "/proc/$(get_server_pid)/mountinfo"
if raincheck-cli get greeting; then false; fi

echo "-- A restart fails no call, even for a client that never retries."
/built/raincheck-load 127.0.0.1:50051 --token-file /etc/raincheck/token --quiet --json /out/report.json \
  --call raincheck.store.v1.StoreService/Increment --data '{"key": "n", "delta": 1}' \
  --concurrency 32 --connections 8 --total 20000 --timeout 60s >/dev/null &
wait_until run_cli get n
systemctl restart raincheck-store
wait $!
jq -c '.calls, .errors' /out/report.json
test "$(jq .generator.lost_connections /out/report.json)" -ge 8
test "$(run_cli get n) $(jq .calls.ok /out/report.json)" = "20000 20000"
test ! -e /out/alerts

echo "-- After a crash, systemd restarts the store and runs the alert hook."
systemctl kill --signal KILL raincheck-store
test "$(run_cli get greeting)" = hello
grep "failed: signal" /out/alerts

echo "-- The watchdog replaces a server that hangs."
mkdir /etc/systemd/system/raincheck-store.service.d
printf '[Service]\nWatchdogSec=3s\n' >/etc/systemd/system/raincheck-store.service.d/watchdog.conf
systemctl daemon-reload
systemctl restart raincheck-store
original_pid=$(get_server_pid)
sleep 4
systemctl reload raincheck-store
test "$(get_server_pid)" = "$original_pid"
kill -STOP "$original_pid"
wait_until has_logged "failed: watchdog"
test "$(run_cli get greeting)" = hello

echo "-- A backup restores."
run_cli export /out/backup
systemctl stop raincheck-store.socket raincheck-store
data_directory=/var/lib/raincheck/raincheck-data
mv $data_directory /var/tmp/corrupt
raincheck-store restore /out/backup --data-dir $data_directory
chown -R --reference=/var/lib/raincheck/ $data_directory
systemctl start raincheck-store
test "$(run_cli increment n)" = 20001

echo "-- A second socket is an error, and replacing the socket's address works."
override_socket() {
  mkdir -p /etc/systemd/system/raincheck-store.socket.d
  printf '%s\n' '[Socket]' "$@" >/etc/systemd/system/raincheck-store.socket.d/override.conf
  systemctl daemon-reload
  systemctl restart raincheck-store.socket || true
}
override_socket ListenStream=127.0.0.2:50051
wait_until has_logged "2 sockets were passed"
override_socket ListenStream= ListenStream=127.0.0.2:50051
test "$(run_cli --server 127.0.0.2:50051 get greeting)" = hello

echo "-- Without IPv6 sockets, [::] serves IPv4."
systemd-run --unit ipv4-only -p Type=notify -p 'RestrictAddressFamilies=AF_INET AF_UNIX' \
  raincheck-store --listen '[::]:50052' --admin '[::]:9465' --allow-anonymous --data-dir /var/tmp/ipv4-only
raincheck-cli --server 127.0.0.1:50052 put greeting hello
if raincheck-cli --server '[::1]:50052' --timeout 1s get greeting; then false; fi
echo "All scenarios passed."
