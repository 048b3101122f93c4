#!/usr/bin/env bash
# Boots the host's systemd in a container with no network and an empty /etc and /var, and
# runs .ci/checks/systemd/scenarios.sh.
set -euo pipefail
source .ci/tools.sh
need_apt jq openssl shellcheck systemd systemd-container
shellcheck .ci/checks/systemd/scenarios.sh
WORK="$(mktemp -d)"
trap 'rm -rf "$WORK"' EXIT
mkdir "$WORK/local" "$WORK/out"

cat >"$WORK/scenarios.service" <<'UNIT'
[Unit]
SuccessAction=exit
FailureAction=exit
[Service]
Type=oneshot
WorkingDirectory=/source
ExecStart=bash .ci/checks/systemd/scenarios.sh
StandardOutput=append:/out/log
UNIT

timeout --kill-after 10 300 systemd-nspawn --quiet --directory / --volatile=yes --private-network \
  --register=no --keep-unit --console=pipe --bind "$WORK/local:/usr/local" --bind "$WORK/out:/out" \
  --bind-ro "$PWD:/source" --bind-ro "$BIN:/built" \
  --bind-ro "$WORK/scenarios.service:/etc/systemd/system/scenarios.service" \
  --boot -- systemd.unit=scenarios.service systemd.firstboot=off </dev/null >"$WORK/console" 2>&1 || true
cat "$WORK/out/log"
grep -qx "All scenarios passed." "$WORK/out/log" || { tail -n 40 "$WORK/console"; exit 1; }
