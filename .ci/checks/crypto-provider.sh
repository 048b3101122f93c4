#!/usr/bin/env bash
# The libraries enable no crypto provider of rustls, and the binaries enable ring alone.
set -euo pipefail

# expect_providers EXPECTED ARGUMENT...: compares the providers that `cargo tree ARGUMENT...` enables.
expect_providers() {
  local features actual
  features="$(cargo tree --locked --edges normal --invert rustls --depth 0 --format '{f}' "${@:2}")"
  actual="$(tr , '\n' <<<"$features" | sed -nE '/^(ring|aws_lc_rs)$/p' | xargs)"
  if [[ "$actual" != "$1" ]]; then
    echo "cargo tree ${*:2}: expected the providers '$1', got '$actual'" >&2
    return 1
  fi
}

expect_providers '' -p raincheck -p raincheck-auth
expect_providers '' -p raincheck-client --no-default-features --features store
expect_providers '' -p raincheck-telemetry --no-default-features
for package in raincheck-store raincheck-lab raincheck-client raincheck-loadtest; do
  expect_providers ring -p "$package"
done
