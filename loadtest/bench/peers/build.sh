#!/usr/bin/env bash
# Usage: build.sh DIR [ntex-grpc|grpc-go|hadoop]...
# Builds other projects' servers for raincheck-bench, on Debian, into DIR. The default is all of them.
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- ntex-grpc grpc-go hadoop
cd "$(dirname "$0")/../../.."
source .ci/tools.sh
lab=raincheck/lab/v1/lab.proto

build_ntex_grpc() {
  local package="$out/ntex-grpc-source"
  need_apt protobuf-compiler
  mkdir -p "$package"
  cp -r loadtest/bench/peers/ntex-grpc/. "$package"
  cargo install --quiet --debug --root "$out" ntex-grpc-codegen
  "$out/bin/ntex-grpc" "proto/$lab" raincheck_lab_v1.rs --out-dir "$package/src" --include-dir proto
  cargo build --release --manifest-path "$package/Cargo.toml" --target-dir "$package/target"
  cp "$package/target/release/ntex-grpc-peer" "$out/ntex-grpc"
  cargo tree --manifest-path "$package/Cargo.toml" --prefix none --no-dedupe | grep -E '^ntex(-grpc|-h2)? ' | sort -u
}

build_grpc_go() {
  need_apt golang-github-golang-protobuf-1-5-dev golang-go golang-google-grpc-dev \
    golang-google-protobuf-dev protobuf-compiler protoc-gen-go protoc-gen-go-grpc
  mkdir -p "$out/go/src"
  protoc -Iproto {--go,--go-grpc}_out="$out/go/src" {--go,--go-grpc}_opt="M$lab=${lab%/*}" "$lab"
  GO111MODULE=off GOPATH="$out/go:/usr/share/gocode" go build -o "$out/grpc-go" loadtest/bench/peers/server.go
}

build_hadoop() {
  need_apt default-jdk-headless
  need_pip pip
  # PySpark's source package is the one on PyPI that holds Hadoop's jars.
  pip download --quiet --no-deps --dest "$out" pyspark
  tar -xzf "$out"/pyspark-*.tar.gz -C "$out" --strip-components 2 --wildcards \
    '*/deps/jars/'{hadoop-client-,slf4j-api,jcl-over-slf4j,log4j-}'*'
  rm "$out"/pyspark-*.tar.gz
  javac -cp "$out/jars/*" -d "$out" loadtest/bench/peers/EchoBench.java
}

for peer; do
  case $peer in
    ntex-grpc) build_ntex_grpc ;;
    grpc-go) build_grpc_go ;;
    hadoop) build_hadoop ;;
    *) echo "the peer must be ntex-grpc, grpc-go or hadoop, got $peer" >&2; exit 2 ;;
  esac
done
