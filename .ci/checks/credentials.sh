#!/usr/bin/env bash
# Checks plain-text tokens, self-signed certificates and IP families with the binaries. It runs
# in a new network namespace, where 192.0.2.1 and 2001:db8::1 are local and not loopback.
set -euo pipefail
source .ci/tools.sh
if [ "${1:-}" != --in-namespace ]; then
  need_apt iproute2 openssl procps shellcheck
  shellcheck -x "$0"
  cargo test --quiet --workspace --test channel --no-run
  exec unshare --net bash "$0" --in-namespace
fi
ip link set lo up
ip address add 192.0.2.1/32 dev lo
ip address add 2001:db8::1/128 dev lo nodad

WORK="$(mktemp -d)"
server_pid=
trap 'stop_server; rm -rf "$WORK"' EXIT

stop_server() {
  [ -z "$server_pid" ] || { kill "$server_pid" && wait "$server_pid"; }
  server_pid=
}

# start_server FLAG...
start_server() {
  stop_server
  : >server.log
  raincheck-store --listen '[::]:50051' --admin '[::]:9464' "$@" 2>>server.log &
  server_pid=$!
  timeout 60 sh -c 'until grep -q listening server.log; do sleep 0.05; done' || { cat server.log; exit 1; }
}

# assert_exit CODE EXPECTED_TEXT COMMAND...
assert_exit() {
  local exit_code=0
  timeout 60 "${@:3}" >output 2>&1 || exit_code=$?
  [ "$exit_code" = "$1" ] && [[ "$(<output)" == *"$2"* ]] && return
  echo "expected exit code $1 and \"$2\", got $exit_code from: ${*:3}" >&2
  cat output >&2
  exit 1
}

# generate_certificate NAME OPENSSL_FLAG...
generate_certificate() {
  openssl req -x509 -newkey rsa:2048 -nodes -keyout "$1.key" -out "$1.pem" "${@:2}" 2>/dev/null
}

test_output=$(cargo test --offline --quiet --workspace --test channel plaintext:: -- --ignored)
grep '1 passed' <<<"$test_output"

PATH="$BIN:$PATH"
cd "$WORK"
echo a-token >token
printf '[principals.web]\ntoken = "a-token"\nread = ""\n' >access.toml
METHOD=raincheck.store.v1.StoreService/List
printf '[[calls]]\ncall = "%s"\nmetadata = { authorization = "Bearer a-token" }\n' $METHOD >scenario.toml
echo '{"authorization": "Bearer a-token"}' >metadata.json
load=(raincheck-load --total 1 --cpus 1 --max-lag 1m --quiet)
list=(--call "$METHOD" --data '{}')

echo "-- A server refuses tokens in plain text off loopback."
for address in 0.0.0.0 '[::]' 192.0.2.1; do
  for flag in --token-file=token --access=access.toml; do
    assert_exit 2 --allow-plaintext raincheck-store --listen "$address:50051" --allow-anonymous $flag
  done
done

echo "-- The CLI and the load tester refuse too, however the header is supplied."
start_server --token-file token --allow-plaintext --audit-log audit.log
for address in 127.0.0.1 0.0.0.0 '[::1]' '[::ffff:127.0.0.1]'; do
  assert_exit 0 '' raincheck-cli --server "$address:50051" --token-file token put key value
done
grep -q '"peer":"127.0.0.1:' audit.log
for target in 192.0.2.1:50051 '[2001:db8::1]:50051'; do
  assert_exit 1 --allow-plaintext raincheck-cli --server "$target" --token-file token get key
  assert_exit 0 value raincheck-cli --server "$target" --token-file token --allow-plaintext get key
done
for flag in --token-file=token --metadata-file=metadata.json '--header=Authorization: Bearer {{.UUID}}' \
  "--metadata=$(<metadata.json)" "--reflect-metadata=$(<metadata.json)"; do
  assert_exit 2 --allow-plaintext "${load[@]}" 192.0.2.1:50051 "${list[@]}" "$flag"
done
assert_exit 2 --allow-plaintext "${load[@]}" 192.0.2.1:50051 --scenario scenario.toml
assert_exit 2 --allow-plaintext env RAINCHECK_TOKEN=a-token "${load[@]}" 192.0.2.1:50051 "${list[@]}"
assert_exit 0 '= 1 ok' "${load[@]}" 192.0.2.1:50051 "${list[@]}" --token-file token --allow-plaintext
assert_exit 0 '= 1 ok' "${load[@]}" 127.0.0.1:50051 "${list[@]}" --token-file token

echo "-- Without a token, as in the Compose file, plain text needs no flag."
start_server --allow-anonymous
assert_exit 0 value raincheck-cli --server 192.0.2.1:50051 get key
assert_exit 0 '= 1 ok' "${load[@]}" 192.0.2.1:50051 "${list[@]}"

echo "-- Certificates from openssl req -x509 work for the server and the client."
generate_certificate server -subj /CN=store.example
generate_certificate client -subj /CN=client -addext subjectAltName=DNS:client.example
start_server --token-file token --tls-cert server.pem --tls-key server.key --tls-client-ca client.pem
tls=(--cacert server.pem --cname store.example)
assert_exit 0 value raincheck-cli --server 192.0.2.1:50051 "${tls[@]}" --token-file token get key
assert_exit 0 value raincheck-cli --server 192.0.2.1:50051 "${tls[@]}" --cert client.pem --key client.key get key
assert_exit 0 '= 1 ok' "${load[@]}" 192.0.2.1:50051 "${list[@]}" "${tls[@]}" --token-file token
assert_exit 2 'not valid for name' "${load[@]}" 192.0.2.1:50051 "${list[@]}" --cacert server.pem

# assert_reachable HOST...
assert_reachable() {
  local host
  start_server --allow-anonymous
  for host; do
    assert_exit 0 value raincheck-cli --server "$host:50051" get key
    : <"/dev/tcp/${host//[][]/}/9464"
  done
}

echo "-- [::] serves dual-stack, IPv6-only and IPv4-only hosts."
sysctl -qw net.ipv6.bindv6only=1
assert_reachable 192.0.2.1 '[2001:db8::1]'
ip -4 address flush dev lo
assert_reachable '[2001:db8::1]'
ip address add 192.0.2.1/32 dev lo
sysctl -qw net.ipv6.conf.all.disable_ipv6=1
assert_reachable 192.0.2.1
