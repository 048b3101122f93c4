#!/usr/bin/env bash
# No crate or module imports against the layers in layers/layers.toml.
set -euo pipefail
source .ci/tools.sh
lint_python .ci/checks/layers/*.py
python -B .ci/checks/layers/check.py
