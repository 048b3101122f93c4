#!/usr/bin/env bash
# Runs gRPC's interoperability cases against grpcio, as both client and server.
set -euo pipefail
source .ci/tools.sh
need_apt grpc-proto
need_pip grpcio grpcio-tools
lint_python server/interop/peer.py

WORK="$(mktemp -d)"
trap 'rm -rf "$WORK"' EXIT
# The package is named `testing`, because grpcio's `grpc` package would shadow `grpc.testing`.
mkdir "$WORK/testing"
for file in empty messages test; do
  sed 's,import "grpc/testing/,import "testing/,' "/usr/share/grpc-proto/grpc/testing/$file.proto" >"$WORK/testing/$file.proto"
done
python -m grpc_tools.protoc -I "$WORK" --python_out="$WORK" --grpc_python_out="$WORK" "$WORK"/testing/*.proto
PYTHONPATH="$WORK" timeout 300 python server/interop/peer.py "$BIN/examples/interop"
