#!/usr/bin/env bash
# Runs deploy/test/cluster.py, with an image of static debug binaries, on a temporary Kubernetes cluster.
# CLUSTER_TOOLS names a directory with `install-cluster` and `cluster COMMAND`, which runs on the node.
set -euo pipefail
source .ci/tools.sh
CLUSTER_TOOLS=${CLUSTER_TOOLS:-../shared/tools}
if [ ! -x "$CLUSTER_TOOLS/cluster" ]; then
  echo "NOT RUN: the cluster test, because $CLUSTER_TOOLS/cluster does not exist." >&2
  exit 0
fi
"$CLUSTER_TOOLS/install-cluster" >/dev/null
need_apt postgresql busybox-static ca-certificates
need_pip grpcio
WORK="$(mktemp -d)"
trap 'rm -rf "$WORK"' EXIT

mkdir -p "$WORK/binaries/bin"
cp /etc/ssl/certs/ca-certificates.crt "$WORK/binaries"
touch server/store/src/main.rs client/src/bin/raincheck-cli/main.rs loadtest/src/main.rs
STATIC_BIN="$WORK/binaries/bin" RUSTC_WRAPPER="$PWD/.ci/checks/cluster/link-static.sh" \
  cargo build --quiet --workspace --bin raincheck-store --bin raincheck-cli --bin raincheck-load

"$CLUSTER_TOOLS/cluster" bash .ci/checks/cluster/provision-node.sh "$WORK" "$BIN" "$TOOLS/python/bin/python"
