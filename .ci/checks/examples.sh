#!/usr/bin/env bash
# Calls the example services with grpcurl and curl.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
need_apt curl openssl
need_conda grpcurl

# start_example NAME ARGUMENT...: serves on a free port until `stop_example`.
start_example() {
  ADDRESS="127.0.0.1:$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
  "$BIN/examples/$1" "$ADDRESS" "${@:2}" &
  EXAMPLE_PID=$!
  timeout 30 bash -c "until (: </dev/tcp/${ADDRESS/:/\/}) 2>/dev/null; do sleep 0.05; done"
}
stop_example() { kill "$EXAMPLE_PID"; wait "$EXAMPLE_PID" || true; }
call_method() { grpcurl -plaintext -max-time 30 -import-path server/examples -proto examples.proto -d '{"text": "Ann"}' "${@:2}" "$ADDRESS" "examples.$1"; }

start_example ledger "$WORK"
expect '{}' call_method Ledger/Append
expect '"number": "1"' call_method Ledger/Append
expect '"Ann"'$'\n''"Ann"' cat "$WORK/journal.txt"
stop_example

# Receipt numbers continue after a restart, even if a crash left a partial line.
printf '"partial' >>"$WORK/journal.txt"
start_example ledger "$WORK"
expect '"number": "2"' call_method Ledger/Append
printf '"Ann"\n%.0s' 1 2 3 | cmp - "$WORK/journal.txt"
stop_example

for server in tonic raincheck; do
  start_example moved "$server"
  expect 'Hello, Ann' call_method Greeter/Greet -H 'tenant: a'
  expect 'missing metadata key: tenant' call_method Greeter/Greet
  stop_example
done

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=example \
  -addext subjectAltName=IP:127.0.0.1 -keyout "$WORK/key.pem" -out "$WORK/cert.pem" 2>/dev/null
cat "$WORK/cert.pem" "$WORK/key.pem" >"$WORK/server.pem"
# send_request PATH CURL_FLAG...: prints the response's head and body.
send_request() { curl -sSi --noproxy '*' --max-time 30 --cacert "$WORK/cert.pem" "${@:2}" "https://$ADDRESS/$1"; }
ORIGIN=https://app.example.com
for server in tonic raincheck; do
  start_example web "$server" "$WORK/server.pem"
  expect '"text": "b"' grpcurl -cacert "$WORK/cert.pem" -max-time 30 -import-path server/examples \
    -proto examples.proto -d '{"text": "a b"}' "$ADDRESS" examples.Splitter/Split
  for version in 1.1 2; do
    flags=("--http$version")
    # tonic's ALPN offers only HTTP/2.
    if [ "$server $version" = 'tonic 1.1' ]; then flags+=(--no-alpn); fi
    for text in "HTTP/$version 200" 'cache-control: no-store' 'Hello, Ann'; do
      expect "$text" send_request greetings/Ann "${flags[@]}"
    done
    expect "access-control-allow-origin: $ORIGIN" send_request examples.Splitter/Split "${flags[@]}" \
      -X OPTIONS -H "origin: $ORIGIN" -H 'access-control-request-method: POST'
    # The request is "a b" in base64. The response is "a", "b" and the trailer grpc-status:0.
    expect AAAAAAMKAWEAAAAAAwoBYg==gAAAAA9ncnBjLXN0YXR1czowDQo= send_request examples.Splitter/Split "${flags[@]}" \
      -H 'content-type: application/grpc-web-text' -H 'accept: application/grpc-web-text' -d AAAAAAUKA2EgYg==
  done
  stop_example
done
