#!/bin/sh
# Installs what the tests need, builds everything and runs them. Arguments go to pytest.
set -eu
. "$(dirname -- "$0")/env.sh"
cd "$root"

scripts/setup.sh test
cargo build --release
if is_mac || [ -n "${TINYMEMMGR_MACHO_RUNNER-}" ]; then scripts/build-macos.sh command; else scripts/build-macos.sh; fi
is_mac || scripts/build-linux.sh
engine/install.sh dist/engine/host
engine/install.sh dist/engine/macos macos
is_mac || engine/install.sh dist/engine/linux-aarch64 linux-aarch64
if [ -n "${TINYMEMMGR_TEST_DISTRIBUTION-}" ]; then
    if is_mac; then scripts/package.sh --debug; else scripts/package.sh --debug macos "linux-$(uname -m)"; fi
fi
# The command would otherwise build the library that it carries once more.
TINYMEMMGR_EMBED=$library cargo test --workspace
is_mac || cargo test --manifest-path tests/loom/Cargo.toml --target-dir target/loom
scripts/smoke-cmake.sh
is_mac || scripts/compatibility.sh git python_quick
pytest --numprocesses auto "$@"
