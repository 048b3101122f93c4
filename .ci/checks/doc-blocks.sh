#!/usr/bin/env bash
# Runs the shell, TOML and JSON blocks of the README and the docs, extracted from the pages.
# Private network and mount namespaces let their ports and host names work as written.
set -euo pipefail
source .ci/tools.sh
if [ "${1:-}" != inside ]; then
  need_apt curl iproute2 jq openssl pgbouncer postgresql zstd
  need_conda grpcurl
  need_pip grpcio grpcio-tools
  exec unshare --net --mount bash "$0" inside
fi
source .ci/blocks.sh
source server/store/tests/start.sh
source server/store/tests/postgres.sh
ip link set lo up
echo '127.0.0.1 localhost store.example db.example' >"$WORK/hosts"
mount --bind "$WORK/hosts" /etc/hosts
REPOSITORY=$PWD
PATH="$BIN:$PATH"
export no_proxy='*'

# print_block PAGE LANGUAGE N: prints a block, and records it as checked.
print_block() {
  echo "$*" >>"$WORK/checked"
  block "$REPOSITORY/$1" "$2" "$3"
}

# run_block PAGE N [SED-SCRIPT]: runs a shell block, which must succeed, and writes its output to the file `output`.
run_block() {
  echo "-- $1, block $2"
  print_block "$1" sh "$2" | sed -E "${3:-}" >block.sh
  # shellcheck disable=SC1091
  source block.sh >output
}

# A stub for cargo that runs the prebuilt binaries.
cargo() {
  case "$*" in
    test | 'test --workspace') ;; # .ci/run has run these.
    'run --release -p raincheck-store') exec raincheck-store ;;
    'run --release -p raincheck-client -- '*) raincheck-cli "${@:6}" ;;
    'run --release -p raincheck-bench -- '*) raincheck-bench --trial --pictures . "${@:6}" ;;
    run) exec "$BIN/examples/first-service" ;;
    'run --example call') "$BIN/examples/first-call" ;;
    *) echo "no stub for: cargo $*" >&2 && return 1 ;;
  esac
}

wait_for_port() { timeout 30 bash -c "until (: </dev/tcp/127.0.0.1/$1) 2>/dev/null; do sleep 0.05; done"; }
start_server() { "$@" & wait_for_port 50051; }

# Stops the servers, which must still be running, and changes to an empty directory.
reset_environment() {
  local pid
  for pid in $(jobs -p); do
    kill "$pid"
    wait "$pid" || [ $? = 143 ]
  done
  cd "$(mktemp -d -p "$WORK")"
}
# shellcheck disable=SC2046
trap 'kill $(jobs -p) 2>/dev/null || true; sh -c "$PG_CTL stop -m immediate" || true; rm -rf "$PG_HOME" "$WORK"' EXIT

PG_PORT=5432
PG_URL=postgres://store:sesame@127.0.0.1/postgres
start_postgres
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=example \
  -keyout "$PG_HOME/server.key" -out "$PG_HOME/server.pem" -CA "$PG_HOME/ca.pem" -CAkey "$PG_HOME/ca.key" \
  -addext subjectAltName=DNS:store.example,DNS:db.example -addext basicConstraints=CA:FALSE 2>/dev/null
sh -c "$PG_CTL reload"
psql -q "$PG_URL" -c 'CREATE DATABASE store' -c "ALTER ROLE store PASSWORD 'PASSWORD'"
export SSL_CERT_FILE="$PG_HOME/ca.pem" RAINCHECK_LOG_LEVEL=warn

reset_environment
run_block README.md 1 '/^cargo run/ s/ *(#.*)?$/ \&/'
run_block README.md 2
expect "$(printf hello | base64)" cat output

reset_environment
run_block docs/first-service.md 1 '/^cargo run/ s/ *#.*/ \&/'
run_block docs/first-service.md 2
expect 'line 1' cat output
expect '"number": "2"' cat output
expect '"paid 5"'$'\n''"paid 7"' cat ledger.txt
# Receipt numbers continue after a restart, even if a crash left a partial line.
ledger=$PWD/ledger.txt
reset_environment
{ cat "$ledger" && printf '"partial'; } >ledger.txt
start_server cargo run
expect 'line 3' cargo run --example call
printf '"paid %s"\n' 5 7 5 | cmp - ledger.txt

reset_environment
run_block docs/store.md 1
expect "$(printf green | base64)" cat output
cp "$PG_HOME/ca.pem" cert.pem
# The wait needs a change to end it.
while raincheck-cli put config/tick tock >/dev/null; do sleep 0.2; done &
ticker=$!
run_block docs/clients.md 1
wait_for_line '"kind":"snapshot"' output
kill "$ticker"
wait "$ticker" || true
cmp cert.pem "$PG_HOME/ca.pem"
expect -3 raincheck-cli get visits
complete -p raincheck-cli >/dev/null
ln -s "$REPOSITORY/client" "$REPOSITORY/proto" .
run_block docs/clients.md 2
expect 'hello from Python' cat output
run_block docs/backups.md 1
mv new-data restored-1
run_block docs/backups.md 2
mv new-data restored-2
backup_directory=$PWD
for data in restored-1 restored-2; do
  reset_environment
  start_server raincheck-store --data-dir "$backup_directory/$data"
  expect green raincheck-cli get config/colour
done
reset_environment
mv "$backup_directory/restored-1" raincheck-data
run_block docs/data-directory.md 1
rm raincheck-data/fjall/version
run_block docs/data-directory.md 2
grep -q 'no acknowledged write was lost' output
start_server raincheck-store
expect green raincheck-cli get config/colour

reset_environment
cp "$PG_HOME/server.pem" chain.pem
cp "$PG_HOME/server.key" key.pem
run_block docs/access.md 1
expect green raincheck-cli --server https://store.example:50051 --token-file token get config/colour

reset_environment
print_block docs/access.md toml 1 >access.toml
start_server raincheck-store --access access.toml --audit-log audit.log \
  --tls-cert "$PG_HOME/server.pem" --tls-key "$PG_HOME/server.key" --tls-client-ca "$PG_HOME/ca.pem"
call_as_web() { grpcurl -H 'authorization: Bearer the-new-token' -d "$2" store.example:50051 "raincheck.store.v1.StoreService/$1"; }
call_as_web Commit '{"writes": [{"check": {"key": "config/a"}}, {"put": {"key": "sessions/1"}}]}' >/dev/null
expect PermissionDenied call_as_web Put '{"key": "config/a"}'
print_block docs/access.md json 1 | jq -c 'del(.time, .peer)' >documented
head -n 1 audit.log | jq -c 'del(.time, .peer)' | diff documented -

reset_environment
run_block docs/postgres.md 1
wait_for_port 50052
expect green raincheck-cli --server 127.0.0.1:50052 get config/colour
wait_for_port 50051
unset RAINCHECK_POSTGRES

reset_environment
print_block docs/settings.md toml 1 >settings.toml
start_server raincheck-store --config settings.toml
raincheck-cli put key value >/dev/null

# No collector listens, so the attempt to export is logged.
reset_environment
log=$WORK/exports
run_block docs/tracing.md 1 "/raincheck-store/ s|\$| 2>$log \&|"
expect 1 cat output
reset_environment
expect TonicTracesClient cat "$log"
run_block docs/tracing.md 2 "s|0.01\$|0 OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4317 raincheck-store 2>$log \&|"
raincheck-cli put key value >/dev/null
reset_environment
expect TonicMetricsClient cat "$log"
[[ "$(<"$log")" != *TonicTracesClient* ]]

print_block docs/overload.md toml 1 >quotas.toml
start_server raincheck-lab --config quotas.toml
raincheck-load localhost:50051 --call raincheck.lab.v1.LabService/Work -q -n 2000 --max-lag 1h >output
expect RESOURCE_EXHAUSTED cat output

# Uses less load than the page does, and asserts nothing about speed.
reset_environment
start_server raincheck-lab
run_block docs/load-testing.md 1 's/--rate 5000 --duration 30s/-q --rate 100 --duration 500ms --max-lag 1h --json east.json/'
expect raincheck.lab.v1.LabService/Echo cat output
jq -e '.calls.ok > 0' east.json >/dev/null
test -s report.html
run_block docs/load-testing.md 2 's|pkg.Service/Get|raincheck.lab.v1.LabService/Echo|
  s/$/ -q --duration 500ms --max-rate 200 --json capacity.json || test -s capacity.json/'
raincheck-load localhost:50051 --call raincheck.lab.v1.LabService/Echo -q -n 50 --max-lag 1h --json west.json >/dev/null
cp east.json before.json
cp east.json after.json
run_block docs/load-testing.md 3 's/50ms/50s/'
test -s all.html
test -s regression.xml

reset_environment
start_server raincheck-store
print_block docs/load-scenarios.md toml 1 >scenario.toml
echo '{"key": "user-1"}' >puts.jsonl
raincheck-load localhost:50051 --scenario scenario.toml -q -n 300 --max-lag 1h >/dev/null
raincheck-cli get user-1
run_block docs/load-scenarios.md 1 's/errors<0.1%./& -q -n 300/'
expect '(expected)' cat output
print_block docs/load-scenarios.md toml 2 >steps.toml
printf 'name,city\nann,Oslo\n' >users.csv
raincheck-load localhost:50051 --scenario steps.toml -q -n 50 --threshold 'errors<=0' >output
expect update/Get cat output
print_block docs/load-scenarios.md toml 3 >test.toml
raincheck-load --config test.toml -q --rate 100 -n 50 --max-lag 1h --threshold 'errors<=0' >/dev/null
test -s results.xml
reset_environment

run_block docs/benchmarks.md 1 's/NAME\.\.\./goodput/'
expect '10×' cat output
test -s goodput.svg

echo "-- The load tester's pages list every flag"
flags=$(raincheck-load --help | grep -E '^ {2,6}(-., )?--' | grep -oE -- '--[a-z-]+' | grep -vxE -- '--(help|version)')
for flag in $flags; do
  grep -q -- "$flag" "$REPOSITORY"/docs/{load-*,moving-from-ghz}.md || { echo "The docs lack $flag" >&2 && exit 1; }
done

# packages.sh checks the first service's manifest, and operations.md says how its commands are tested.
cd "$REPOSITORY"
awk '/^ *```/ && (inside = !inside) && $1 !~ /^```(text|rust|diff|proto)?$/ {
  language = substr($1, 4)
  print FILENAME, language, ++count[FILENAME, language]
}' README.md docs/*.md | grep -vE '^docs/(operations.md|first-service.md toml)' | sort >"$WORK/documented-blocks"
sort "$WORK/checked" | diff "$WORK/documented-blocks" - || { echo "These blocks are not run." >&2 && exit 1; }
