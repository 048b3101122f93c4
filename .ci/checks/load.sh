#!/usr/bin/env bash
# Runs the load tester against Python, Go, C++ and etcd servers, and checks its output in tmux and
# Chromium.
set -euo pipefail
source .ci/tools.sh
need_apt chromium etcd-client etcd-server g++ golang-github-golang-protobuf-1-5-dev golang-go \
  golang-google-grpc-dev golang-google-protobuf-dev jq libgrpc++-dev libprotobuf-dev openssl \
  pkg-config protobuf-compiler protobuf-compiler-grpc protoc-gen-go protoc-gen-go-grpc tmux
need_pip grpcio grpcio-reflection grpcio-tools mypy ruff types-grpcio types-grpcio-reflection \
  types-protobuf

work_directory=$(mktemp -d)
server_pids=()
clean_up() {
  tmux -S "$work_directory/tmux" kill-server 2>/dev/null || true
  kill "${server_pids[@]}" 2>/dev/null || true
  wait
  rm -rf "$work_directory"
}
trap clean_up EXIT
cp loadtest/tests/protos/* loadtest/tests/peers/* "$work_directory"
cd "$work_directory"

# wait_until COMMAND...: polls until COMMAND succeeds. The last attempt shows its output.
wait_until() {
  for _ in $(seq 300); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
  "$@"
}

# start_server NAME COMMAND...: starts a server that prints its port, and writes that to NAME.port
start_server() {
  "${@:2}" >"$1.port" &
  server_pids+=($!)
  wait_until test -s "$1.port"
}

# assert_report FILTER ARGUMENT...: makes 100 calls, which must all succeed and satisfy the jq filter
assert_report() {
  echo "${*:2}"
  "$BIN/raincheck-load" "${@:2}" -q -n 100 --max-lag 1h --threshold 'errors<=0' --json report.json \
    >summary.txt || { cat summary.txt; return 1; }
  jq -e ".calls.ok == 100 and $1" report.json >/dev/null
}

check_call_types() {
  local call=("$@" --call)
  local message_counts='.stream | [.messages_sent, .messages_received]'
  assert_report true "${call[@]}" test.Shapes/Unary -d '{"text": "{{uuid}}"}' --rate 1000
  assert_report true "${call[@]}" test.Shapes/Unary -d '{"text": "{{randomString 200000}}"}' -c 4
  assert_report true "${call[@]}" test.Shapes/Unary -d '{"text": "small"}' -c 4 --compression gzip
  assert_report "($message_counts) == [100, 500]" "${call[@]}" test.Shapes/Download -d '{"count": 5}' -c 4
  assert_report "($message_counts) == [300, 100]" "${call[@]}" test.Shapes/Upload -d '[{}, {}, {}]' -c 4
  assert_report "($message_counts) == [700, 700]" "${call[@]}" test.Shapes/Chat -d '{}' -c 4 --stream-call-count 7
}

echo "-- Python"
ruff check --line-length 100 server.py
ruff format --line-length 100 --check server.py
mypy --strict --cache-dir "$TOOLS/mypy" server.py
python -m grpc_tools.protoc -I. --include_imports -odescriptors.binpb {shapes,mapping,editions}.proto
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=peer.test \
  -addext subjectAltName=DNS:peer.test -addext basicConstraints=critical,CA:FALSE \
  -keyout key.pem -out certificate.pem 2>/dev/null
start_server python python server.py "$work_directory"
check_call_types unix:python.sock
assert_report true "127.0.0.1:$(<python.port)" --cacert certificate.pem --cname peer.test \
  --cert certificate.pem --key key.pem --call test.Shapes/Unary -d '{}'
for schema in "" "--protoset descriptors.binpb" "--proto mapping.proto"; do
  for data in mapping.json mapping.template; do
    # shellcheck disable=SC2086
    assert_report true unix:python.sock $schema --call mapping.Mapping/Send -D $data
  done
done
assert_report true unix:python.sock --call editions.Modern/Send -D editions.json
assert_report true unix:python.sock --call editions.Modern/Send --protoset descriptors.binpb \
  -d "$(sed 's/: 1}/: {{randomInt 1 2}}}/' editions.json)"

echo "-- Go"
mkdir -p go/src
protoc --go_out=go/src --go-grpc_out=go/src shapes.proto
export GO111MODULE=off GOPATH="$work_directory/go:/usr/share/gocode" CGO_ENABLED=0
test -z "$(gofmt -l server.go)"
go vet server.go
go build -o go-server server.go
start_server go ./go-server
check_call_types "127.0.0.1:$(<go.port)"

echo "-- C++"
protoc --cpp_out=. --grpc_out=. --plugin=protoc-gen-grpc="$(command -v grpc_cpp_plugin)" shapes.proto
# shellcheck disable=SC2046
cat shapes.pb.cc shapes.grpc.pb.cc server.cc | g++ -Wall -Werror -I. -o cpp-server -x c++ - \
  -lgrpc++_reflection $(pkg-config --cflags --libs grpc++ protobuf)
start_server cpp ./cpp-server
check_call_types "127.0.0.1:$(<cpp.port)"

echo "-- etcd"
# etcd names a Unix socket like a host and port.
etcd --listen-client-urls unix://etcd:0 --advertise-client-urls unix://etcd:0 \
  --listen-peer-urls unix://peer:0 --data-dir etcd-data 2>etcd.log &
server_pids+=($!)
wait_until etcdctl --endpoints unix://etcd:0 endpoint health
etcd=(unix:etcd:0 --proto etcd.proto --call)
assert_report true "${etcd[@]}" etcdserverpb.KV/Put -d '{"key": "k{{counter}}", "value": "v{{counter}}"}'
assert_report true "${etcd[@]}" etcdserverpb.KV/Range -d '{"key": "k{{zipf 99}}"}' --rate 500
test "$(etcdctl --endpoints unix://etcd:0 get --prefix k --keys-only | grep -c .)" = 100
test "$(etcdctl --endpoints unix://etcd:0 get k42 --print-value-only)" = v42

echo "-- Terminal"
printf '%s\n' '{}' '{"code": 3, "text": "<b id=injected>bold</b>\u001b]2;injected\u0007"}' >injection.jsonl
run_tmux() { tmux -u -S "$work_directory/tmux" "$@"; }
grep_terminal() { run_tmux capture-pane -p -J | grep -F -- "$1"; }
run_tmux new-session -d -x 60 -y 50 "trap : INT; '$BIN/raincheck-load' unix:python.sock -r 100 -z 1m \
  --call test.Shapes/Unary -D injection.jsonl --html report.html; echo exit \$?; sleep 60"
wait_until grep_terminal 'INVALID_ARGUMENT: <b id=injected>bold</b>\u{1b}'
sleep 2
test "$(grep_terminal 'in flight' | wc -l)" = 1
run_tmux send-keys C-c
wait_until grep_terminal 'exit 130'
grep_terminal 'planned ='
test -z "$(grep_terminal 'in flight')"
test "$(run_tmux display-message -p '#{pane_title}')" != injected

echo "-- Browser"
browser=(chromium --headless --disable-gpu --no-first-run --disable-background-networking
  --disable-component-update --disable-sync --user-data-dir="$work_directory/browser")
if [ "$(id -u)" = 0 ]; then browser+=(--no-sandbox); fi
"${browser[@]}" --dump-dom "file://$work_directory/report.html" >page.html 2>browser.log
test "$(grep -o '<svg' page.html | wc -l)" = 5
grep -qF '&lt;b id=injected&gt;bold' page.html
test "$(grep -c '<b id' page.html)" = 0
