#!/usr/bin/env bash
# Checks that the published crates, and the service in docs/first-service.md, compile from the packages alone.
set -euo pipefail
source .ci/tools.sh
source .ci/blocks.sh
need_apt jq
export CARGO_TARGET_DIR="${BIN%/debug}"
# A fixed path, so that repeated runs reuse their build artifacts.
work_directory="$CARGO_TARGET_DIR/packages"
rm -rf "$work_directory"
mkdir -p "$work_directory"/ledger/{src,examples}

packages=()
printf '[workspace]\nresolver = "3"\nmembers = ["ledger", "raincheck*"]\n' >"$work_directory/Cargo.toml"
# With the same profiles, the dependencies that clippy has checked are reused.
sed -n '/^\[profile/,$p' Cargo.toml >>"$work_directory/Cargo.toml"
echo '[patch.crates-io]' >>"$work_directory/Cargo.toml"
cp Cargo.lock "$work_directory"
crates=$(cargo metadata --no-deps --format-version 1 | jq -r '.packages[] | select(.publish != []) | "\(.name)-\(.version)"')
for crate in $crates; do packages+=(--package "${crate%-*}"); done
cargo package --quiet --no-verify --allow-dirty "${packages[@]}"
for crate in $crates; do
  # Packaged files have a fixed mtime, so without --touch cargo would treat changed files as up to date.
  tar --touch -xzf "$CARGO_TARGET_DIR/package/$crate.crate" -C "$work_directory"
  cmp LICENSE "$work_directory/$crate/LICENSE"
  cmp README.md "$work_directory/$crate/README.md"
  echo "${crate%-*} = { path = \"$crate\" }" >>"$work_directory/Cargo.toml"
done

page=docs/first-service.md
block $page toml 1 | sed -n 's|^\([a-z-]*\) = { path = "../raincheck/\([^"]*\)".*|\1 \2|p' |
  while read -r name directory; do grep -qx "name = \"$name\"" "$directory/Cargo.toml"; done
block $page toml 1 | sed 's|path = "../raincheck/[^"]*"|version = "*"|' >"$work_directory/ledger/Cargo.toml"
block $page proto 1 >"$work_directory/ledger/ledger.proto"
block $page rust 1 >"$work_directory/ledger/build.rs"
block $page rust 2 >"$work_directory/ledger/src/main.rs"
block $page rust 3 >"$work_directory/ledger/examples/call.rs"

cd "$work_directory"
cargo check --quiet --workspace --all-targets
