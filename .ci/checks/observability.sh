#!/usr/bin/env bash
# Checks the servers' telemetry with Prometheus, Chromium and Jaeger, and gRPC-Web with Chromium.
# With SCREENSHOT_DIRECTORY=docs/images, it also takes the screenshots for the docs.
set -euo pipefail
source .ci/tools.sh
source .ci/checks/observe/prepare.sh
need_apt prometheus chromium openssl
need_conda jaeger-all-in-one
command -v npm >/dev/null || need_conda nodejs
npm install --silent --no-audit --no-fund --prefix "$TOOLS/node" typescript@~7.1.2 oxlint@~1.101.0
PATH="$TOOLS/node/node_modules/.bin:$PATH"

lint_python .ci/checks/observe/*.py
tsc --allowJs --checkJs --strict --noEmit --target es2022 --module es2022 server/runtime/src/admin/page.js
oxlint --deny-warnings server/runtime/src/admin/page.js
promtool check rules deploy/monitoring/alerts.yaml
promtool test rules deploy/monitoring/alerts.test.yaml

for check in dashboard status_page grpc_web export variables traces; do
  python ".ci/checks/observe/$check.py"
done
