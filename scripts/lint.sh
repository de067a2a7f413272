#!/bin/sh
# Runs every linter, with warnings as errors.
set -eu
. "$(dirname -- "$0")/env.sh"
cd "$root"

scripts/setup.sh lint
cargo fmt --all --check
cargo clippy --workspace --all-targets -- -D warnings
cargo clippy -p tinymemmgr-cli --no-default-features -- -D warnings
for workspace in tests/fuzz tests/loom; do
    cargo fmt --all --check --manifest-path $workspace/Cargo.toml
done
is_mac || cargo clippy --manifest-path tests/fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings
is_mac || cargo clippy --manifest-path tests/loom/Cargo.toml --target-dir target/loom --workspace --tests -- -D warnings
clippy="cargo-zigbuild clippy"
is_mac && clippy="cargo clippy"
$clippy --target aarch64-apple-darwin -- -D warnings
$clippy -p tinymemmgr -p tinymemmgr-engine --target x86_64-apple-darwin -- -D warnings
is_mac || $clippy -p tinymemmgr --target aarch64-unknown-linux-gnu -- -D warnings
git ls-files -z '*.sh' .ci/run | xargs -0 shellcheck --external-sources --source-path=SCRIPTDIR --source-path=scripts
ruff check
ruff format --check
git ls-files -z '*.py' ':!tests' | xargs -0 mypy --strict
actionlint
