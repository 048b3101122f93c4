#!/usr/bin/env bash
# Checks deploy/ without a cluster: the chart's templates, the Compose file and the systemd units.
set -euo pipefail
source .ci/tools.sh
source .ci/checks/observe/prepare.sh
need_apt systemd prometheus shellcheck
need_conda docker-compose
[ -x "$TOOLS/conda/bin/helm" ] || need_conda kubernetes-helm
need_pip pyyaml types-pyyaml

MYPYPATH="$MYPYPATH:.ci/checks/observe" lint_python deploy/test/*.py .ci/checks/{cluster,deploy}/*.py
shellcheck -x deploy/systemd/raincheck-alert .ci/checks/cluster/*.sh loadtest/bench/peers/*.sh loadtest/fuzz/*.sh
helm lint --quiet --strict deploy/helm/raincheck

docker-compose -f deploy/compose/compose.yaml config --quiet
cp deploy/compose/prometheus.yaml deploy/monitoring/alerts.yaml "$WORK"
promtool check config "$WORK/prometheus.yaml"

for check in chart systemd; do
  PYTHONPATH="$PYTHONPATH:.ci/checks/observe" python ".ci/checks/deploy/$check.py"
done
