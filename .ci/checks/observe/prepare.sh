# Installs packages and generates stubs for the Python checks. Source it after .ci/tools.sh.

need_pip grpcio grpcio-tools mypy-protobuf types-protobuf playwright \
  opentelemetry-sdk opentelemetry-proto opentelemetry-exporter-otlp-proto-grpc

WORK="$(mktemp -d)"
trap 'rm -rf "$WORK"' EXIT
export BIN WORK PYTHONPATH="$WORK/python" MYPYPATH="$WORK/python" PYTHONDONTWRITEBYTECODE=1

mkdir "$WORK/python"
python -m grpc_tools.protoc -I proto --python_out="$WORK/python" --grpc_python_out="$WORK/python" \
  --mypy_out=quiet:"$WORK/python" --mypy_grpc_out=quiet:"$WORK/python" \
  raincheck/lab/v1/lab.proto raincheck/store/v1/store.proto
