#!/usr/bin/env bash
# Runs the benchmark, getting and building whatever the chosen rows need. See --help, and
# docs/performance.md for the method.
set -euo pipefail

# shellcheck source=scripts/env.sh
. "$(dirname -- "$0")/env.sh"
cargo build --quiet --manifest-path "$root/Cargo.toml" --package tinymemmgr-bench
exec "${CARGO_TARGET_DIR:-$root/target}/debug/tinymemmgr-bench" "$@"
