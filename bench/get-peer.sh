#!/usr/bin/env bash
# Usage: get-peer.sh mimalloc|snmalloc|jemalloc|tcmalloc
# Puts the peer into .tools/peers, as a shared library with its makers' default release options,
# unless it is there already. Prints the library's path.
set -euo pipefail

# When these change, delete .tools/peers.
mimalloc="libmimalloc-sys@3.7.3"
snmalloc="snmalloc-sys@0.7.6"
jemalloc="tikv-jemalloc-sys@0.8.0"
jemalloc_version="5.4.0-1-g27ab18cd0c6e61b78bd38b900d106509f257fd72"
tcmalloc="gperftools=2.18.1"

peers=$(cd "$(dirname "$0")/.." && pwd)/.tools/peers
suffix=so
[[ $(uname) == Darwin ]] && suffix=dylib
jobs=$(getconf _NPROCESSORS_ONLN)
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
mkdir -p "$peers"

# Unpacks the crate NAME@VERSION and enters its directory.
enter_crate() {
    local package=$temp_directory/uses-${1%@*}
    cargo new --quiet --lib --vcs none "$package"
    cd "$package"
    cargo add --quiet "${1%@*}@=${1#*@}"
    cargo vendor --quiet --respect-source-config
    cd "vendor/${1%@*}"
}

# The crate leaves out mimalloc's CMake files, so these are their flags for a shared release build.
get_mimalloc() {
    enter_crate "$mimalloc"
    local flags=(-O3 -DNDEBUG -std=gnu11 -fPIC -shared -pthread -fvisibility=hidden
        -ftls-model=initial-exec -fno-builtin-malloc
        -DMI_MALLOC_OVERRIDE=1 -DMI_SHARED_LIB=1 -DMI_SHARED_LIB_EXPORT=1)
    case $(uname -sm) in
    "Darwin arm64") flags+=(-DMI_OSX_ZONE=1 -DMI_OSX_INTERPOSE=1 -march=armv8.3-a) ;;
    Darwin*) flags+=(-DMI_OSX_ZONE=1 -DMI_OSX_INTERPOSE=1) ;;
    *aarch64) flags+=(-march=armv8.1-a) ;;
    esac
    cc "${flags[@]}" -Imimalloc/include mimalloc/src/static.c -o "$1"
}

get_snmalloc() {
    enter_crate "$snmalloc"
    cmake -S upstream -B build -DCMAKE_BUILD_TYPE=Release -DSNMALLOC_BUILD_TESTING=OFF
    cmake --build build --target snmallocshim --parallel "$jobs"
    cp "build/libsnmallocshim.$suffix" "$1"
}

get_jemalloc() {
    enter_crate "$jemalloc"
    cp configure/configure jemalloc
    cd jemalloc
    sh configure --with-version="$jemalloc_version"
    make -j "$jobs" build_lib_shared
    cp "lib/libjemalloc.$suffix" "$1"
}

# On Linux a copy, so that programs keep the system's C++ library as they do under the other peers.
get_tcmalloc() {
    micromamba create --yes --prefix "$peers/gperftools" --channel conda-forge "$tcmalloc"
    local library=$peers/gperftools/lib/libtcmalloc_minimal.$suffix
    if [[ $suffix == so ]]; then cp "$library" "$1"; else ln -s "$library" "$1"; fi
}

library=$peers/lib$1.$suffix
if [[ ! -e $library ]]; then
    echo "Getting $1; the log is $peers/$1.log" >&2
    "get_$1" "$library" >"$peers/$1.log" 2>&1
fi
echo "$library"
