#!/usr/bin/env bash
# A RUSTC_WRAPPER that links each binary a second time, statically, into $STATIC_BIN.
# Setting +crt-static for the whole build would compile every dependency again.
set -euo pipefail
"$@"
[ -n "${CARGO_BIN_NAME:-}" ] || exit 0
command=()
while (($#)); do
  case "$1 ${2:-}" in
    "--out-dir "* | "-C incremental="* | "-C extra-filename="* | "--force-warn "*) shift ;;
    --emit=* | --force-warn=* | --json=* | --error-format=*) ;;
    *) command+=("$1") ;;
  esac
  shift
done
"${command[@]}" -C target-feature=+crt-static -C strip=symbols -o "$STATIC_BIN/$CARGO_BIN_NAME"
