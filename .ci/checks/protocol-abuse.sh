#!/usr/bin/env bash
# Runs malicious and faulty HTTP/2 clients on loopback, alongside a well-behaved client.
set -euo pipefail
source .ci/tools.sh
lint_python server/lab/tests/protocol_abuse.py
timeout 400 python server/lab/tests/protocol_abuse.py "$BIN/raincheck-lab"
