#!/bin/sh
# Builds dist/linux-ARCH/libtinymemmgr.so for x86_64 and aarch64, needing no more than glibc 2.17.
#
# Usage: build-linux.sh [x86_64] [aarch64]
set -eu
. "$(dirname -- "$0")/env.sh"
"$root/scripts/setup.sh" cross
cd "$root"

[ $# -gt 0 ] || set -- x86_64 aarch64
for arch; do
    cargo zigbuild --release -p tinymemmgr --target "$arch-unknown-linux-gnu.2.17"
    mkdir -p "dist/linux-$arch"
    install -C -m 644 "target/$arch-unknown-linux-gnu/release/libtinymemmgr.so" "dist/linux-$arch/"
done
