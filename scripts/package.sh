#!/bin/sh
# Builds release archives in dist/, and lists their checksums in dist/SHA256SUMS.
#
# Usage: package.sh [--debug] [macos] [linux-x86_64] [linux-aarch64] [host]
# The default is the first three, or on a Mac the first. Only the named platforms are built.
# `host` packs a plain `cargo build --release`.
# `--debug` is for the tests: it cross-builds an unoptimized command, and writes to dist/debug.
set -eu
. "$(dirname -- "$0")/env.sh"
cd "$root"

# Each add_* function puts files for $platform into $stage, the archive's top directory.

# The command embeds the library that is packed next to it.
add_programs() {
    case $platform in
    host)
        cargo build --release
        cp "$library" target/release/tinymemmgr "$stage"
        ;;
    macos)
        scripts/build-macos.sh
        cp dist/macos/libtinymemmgr.dylib "$stage"
        (
            export TINYMEMMGR_EMBED="$root/dist/macos/libtinymemmgr.dylib"
            build_universal tinymemmgr-cli "$profile" tinymemmgr "$stage"
        )
        ;;
    *)
        scripts/build-linux.sh "${platform#linux-}"
        target=${platform#linux-}-unknown-linux-gnu
        TINYMEMMGR_EMBED=$root/dist/$platform/libtinymemmgr.so \
            cargo zigbuild --profile "$profile" -p tinymemmgr-cli --target "$target.2.17"
        cp "dist/$platform/libtinymemmgr.so" "$stage"
        cp "target/$target/$(get_profile_directory "$profile")/tinymemmgr" "$stage"
        ;;
    esac
}

add_documents() {
    cp -R README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs "$stage"
    python3 scripts/list_licenses.py "$platform" >"$stage/THIRD-PARTY-LICENSES"
}

profile=release output=dist
if [ "${1-}" = --debug ]; then
    profile=dev output=dist/debug
    shift
fi
if [ $# -eq 0 ]; then
    set -- macos
    is_mac || set -- macos linux-x86_64 linux-aarch64
fi
for platform; do
    case $platform in
    macos | host) ;;
    linux-x86_64 | linux-aarch64) ! is_mac || fail "$platform is built on Linux" ;;
    *) fail "'$platform' is not macos, linux-x86_64, linux-aarch64 or host" ;;
    esac
done

version=$(cargo pkgid -p tinymemmgr-cli | sed 's/.*[#@]//')
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
mkdir -p "$output"
owner_flags='--owner 0 --group 0'
is_mac && owner_flags='--uid 0 --gid 0 --no-mac-metadata --no-xattrs'

for platform; do
    name=tinymemmgr-$version-$platform
    stage=$work_directory/$name
    mkdir "$stage"
    add_programs
    add_documents
    cp -R scripts/tinymemmgr-run.sh cli/completions "$stage"
    engine/install.sh "$stage" "$platform"
    # shellcheck disable=SC2086 # a list of flags
    tar -czf "$work_directory/archive" $owner_flags -C "$work_directory" "$name"
    mv "$work_directory/archive" "$output/$name.tar.gz"
    echo "$output/$name.tar.gz"
done
cd "$output"
if has sha256sum; then sha256sum tinymemmgr-*.tar.gz; else shasum -a 256 tinymemmgr-*.tar.gz; fi >SHA256SUMS
