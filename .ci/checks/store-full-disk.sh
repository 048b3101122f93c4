#!/usr/bin/env bash
# Fills a tmpfs. Errors must name the cause, no acknowledged write may be lost, and a failed restore
# must leave no partial data.
set -euo pipefail
# A new mount namespace ensures that the tmpfs is unmounted on exit.
[ "${1:-}" = --in-namespace ] || exec unshare --map-root-user --mount bash "$0" --in-namespace
source .ci/tools.sh
source server/store/tests/start.sh
trap 'stop_store; umount "$WORK/small"; rm -rf "$WORK"' EXIT

run_cli() { "$BIN/raincheck-cli" --server "$ADDRESS" "$@"; }
resize_disk() { mount -o "remount,size=$1" "$WORK/small"; }
ENOSPC_MESSAGE='No space left on device'

mkdir "$WORK/small"
mount -t tmpfs -o size=6m tmpfs "$WORK/small"
head -c 1000000 /dev/urandom >"$WORK/value"
STORAGE="--data-dir=$WORK/small/data"

start_store
acknowledged_count=0
while run_cli --timeout 3s put "key/$acknowledged_count" --file "$WORK/value" >/dev/null 2>"$WORK/error"; do
  ((++acknowledged_count < 10))
done
((acknowledged_count > 2))
expect 'its disk is full' cat "$WORK/error"
expect 'ERROR' grep 'its disk is full' "$WORK/log"

echo "A full store can still be exported, though not to its own disk."
expect "$ENOSPC_MESSAGE" run_cli export "$WORK/small/backup"
[ "$(ls -A "$WORK/small")" = data ]
expect "exported $acknowledged_count keys" run_cli export "$WORK/backup"

echo "With free space, the store accepts writes again and has every acknowledged write."
resize_disk 64m
run_cli put recovered ''
stop_store
start_store
for ((key = 0; key < acknowledged_count; key++)); do
  run_cli get "key/$key" | cmp - "$WORK/value"
done
run_cli put again ''
stop_store

echo "A restore that does not fit leaves an empty store."
rm -r "$WORK/small/data"
resize_disk 2m
expect "$ENOSPC_MESSAGE" "$BIN/raincheck-store" restore "$WORK/backup" "$STORAGE"
resize_disk 64m
expect "restored $acknowledged_count keys" "$BIN/raincheck-store" restore "$WORK/backup" "$STORAGE"
