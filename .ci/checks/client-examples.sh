#!/usr/bin/env bash
# Lints the example in each language, and runs it against the store, also with a stream
# limit of 0 and with a quota.
set -euo pipefail
source .ci/tools.sh
source server/store/tests/start.sh
need_pip grpcio grpcio-tools mypy mypy-protobuf ruff types-grpcio
need_apt protobuf-compiler golang-go golang-google-grpc-dev golang-google-protobuf-dev \
  golang-github-golang-protobuf-1-5-dev protoc-gen-go protoc-gen-go-grpc \
  default-jdk-headless libgrpc-java protobuf-compiler-grpc-java-plugin libperfmark-java libprotobuf-java \
  libnetty-java libguava-java libgeronimo-annotation-1.3-spec-java libgoogle-gson-java
PROTO=raincheck/store/v1/store.proto
CONFIG=client/service-config.json

generate_python --mypy_out=quiet:"$WORK/python" --mypy_grpc_out=quiet:"$WORK/python"
ruff check --no-cache --line-length 100 --select E,F,B,ANN,UP client/python
ruff format --no-cache --line-length 100 --check client/python
MYPYPATH="$WORK/python" mypy --strict --follow-imports=silent --cache-dir "$WORK/mypy" client/python/example.py
run_python_example() { PYTHONPATH="$WORK/python" python client/python/example.py "$ADDRESS"; }

(cd client/node && npm install --engine-strict --silent --no-audit --no-fund && npm run --silent lint)
run_node_example() { node client/node/example.js "$ADDRESS"; }

export GO111MODULE=off GOPATH="$WORK/go:/usr/share/gocode"
mkdir -p "$WORK/go/src"
protoc -I proto --go_out="$WORK/go/src" --go-grpc_out="$WORK/go/src" \
  --go_opt="M$PROTO=example/storepb" --go-grpc_opt="M$PROTO=example/storepb" "$PROTO"
gofmt -d client/go | diff /dev/null -
go vet client/go/example.go
go build -o "$WORK/go/example" client/go/example.go
# The grpc-go that Debian packages retries only with GRPC_GO_RETRY=on.
run_go_example() { GRPC_GO_RETRY=on "$WORK/go/example" "$ADDRESS" "$CONFIG"; }

jars=(/usr/share/java/{grpc-{api,context,core,netty,protobuf,protobuf-lite,stub},netty-all,guava,gson,protobuf,perfmark-api,geronimo-annotation-1.3-spec}.jar
  /usr/share/java/netty-{buffer,codec,codec-http,codec-http2,common,handler,handler-proxy,resolver,transport}.jar)
CLASSPATH="$WORK/java:$(IFS=:; echo "${jars[*]}")"
export CLASSPATH
mkdir "$WORK/java"
protoc -I proto --java_out="$WORK/java" --grpc-java_out="$WORK/java" \
  --plugin=protoc-gen-grpc-java="$(command -v grpc_java_plugin)" "$PROTO"
javac -nowarn -d "$WORK/java" "$WORK"/java/raincheck/store/v1/*.java
javac -Xlint:all,-path,-classfile -Werror -d "$WORK/java" client/java/Example.java
run_java_example() { java Example "$ADDRESS" "$CONFIG"; }

visit_count=0
# check_example LANGUAGE
check_example() {
  local expected="hello from $1"$'\n'"visits: $((++visit_count))"
  case $1 in Python | Node) expected+=$'\n'"watched: visits $visit_count" ;; esac
  expect "$expected" "run_${1,,}_example"
}

start_store
for language in Python Node Go Java; do check_example "$language"; done

# An overloaded server lowers its stream limit to 0. Each client must wait until it is restored.
lint_python .ci/checks/clients/stream_limit_proxy.py
exec {proxy}< <(exec timeout 300 python .ci/checks/clients/stream_limit_proxy.py "$ADDRESS")
proxy_pid=$!
read -r -u "$proxy" proxy_address
for language in Python Node Go Java; do
  ADDRESS=$proxy_address check_example "$language"
  read -r -t 5 -u "$proxy"
  while read -r -t 0.1 -u "$proxy"; do :; done
done
kill "$proxy_pid"
stop_store

# The quota refuses an example's second and third calls. The retry policy's backoffs total less than
# 1 s, so those calls succeed only if the client waits for the server's pushback.
for language in Python Node Go Java; do
  start_store --quota rate=1/2s
  start_millis=$(now_millis)
  check_example "$language"
  echo "$language honoured the pushback, and took $(($(now_millis) - start_millis)) ms."
  (($(now_millis) - start_millis >= 4000))
  stop_store
done
