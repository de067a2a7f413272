#!/bin/sh
# Builds dist/macos/libtinymemmgr.dylib for x86_64 and arm64, on a Mac or on Linux.
#
# Usage: build-macos.sh [command]
# `command` adds dist/macos/tinymemmgr, a universal debug build for the tests.
set -eu
. "$(dirname -- "$0")/env.sh"
"$root/scripts/setup.sh" cross
cd "$root"

mkdir -p dist/macos
build_universal tinymemmgr release libtinymemmgr.dylib dist/macos
if [ "${1-}" = command ]; then
    export TINYMEMMGR_EMBED="$root/dist/macos/libtinymemmgr.dylib"
    build_universal tinymemmgr-cli dev tinymemmgr dist/macos
fi
