#!/bin/sh
# Builds the static library, and installs it in PREFIX with the headers, the CMake package and the
# pkg-config file. The installation is relocatable.
#
# Usage: install.sh PREFIX [host | macos | linux-x86_64 | linux-aarch64]
set -eu
. "$(dirname -- "$0")/../scripts/env.sh"

case $#:${1-} in
[12]:[!-]*) ;;
*) fail "usage: install.sh PREFIX [host | macos | linux-x86_64 | linux-aarch64]" ;;
esac
prefix=$1
platform=${2:-host}
engine=$root/engine
archive=libtinymemmgr_engine.a
target_directory=${CARGO_TARGET_DIR:-$root/target}

run_cargo() {
    cargo "$@" --release --manifest-path "$engine/Cargo.toml" --target-dir "$target_directory"
}

cross_build() {
    "$root/scripts/setup.sh" cross
    if is_mac; then run_cargo build "$@"; else run_cargo zigbuild "$@"; fi
}

case $platform in
host)
    run_cargo build
    print_archive() { cat "$target_directory/release/$archive"; }
    ;;
macos)
    cross_build --target x86_64-apple-darwin --target aarch64-apple-darwin
    print_archive() {
        python3 "$engine/package/universal.py" \
            "$target_directory/x86_64-apple-darwin/release/$archive" \
            "$target_directory/aarch64-apple-darwin/release/$archive"
    }
    ;;
linux-x86_64 | linux-aarch64)
    ! is_mac || fail "cannot build $platform on macOS; run this command on Linux"
    target=${platform#linux-}-unknown-linux-gnu
    cross_build --target "$target"
    print_archive() { cat "$target_directory/$target/release/$archive"; }
    ;;
*) fail "'$platform' is not host, macos, linux-x86_64 or linux-aarch64" ;;
esac

version=$(cargo pkgid --manifest-path "$engine/Cargo.toml" | sed 's/.*[#@]//')
install_template() {
    sed "s/@VERSION@/$version/" "$engine/package/$1.in" >"$2/$1"
}

mkdir -p "$prefix/include" "$prefix/lib/cmake/tinymemmgr" "$prefix/lib/pkgconfig"
print_archive >"$prefix/lib/$archive"
cp "$engine"/include/* "$prefix/include"
cp "$engine/package/tinymemmgr-config.cmake" "$prefix/lib/cmake/tinymemmgr"
install_template tinymemmgr-config-version.cmake "$prefix/lib/cmake/tinymemmgr"
install_template tinymemmgr.pc "$prefix/lib/pkgconfig"
