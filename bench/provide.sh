#!/usr/bin/env bash
# Usage: provide.sh NAME [REVISION]
# Builds, finds or installs one library or program for the benchmark, and prints its path.
# If it cannot be installed on this machine, prints the reason instead and exits with 3.
set -euo pipefail

cd "$(dirname "$0")/.."
target=${CARGO_TARGET_DIR:-$PWD/target}
conda=$PWD/.tools/bench-programs
suffix=so
[[ $(uname) == Darwin ]] && suffix=dylib
PATH=$conda/bin:$PATH:/usr/games
export PKG_CONFIG_PATH=$conda/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
mkdir -p "$target/bench"

exit_unavailable() {
    echo "$1"
    exit 3
}

# Usage: install_packages "DEBIAN PACKAGES" "CONDA-FORGE PACKAGES"
# shellcheck disable=SC2086 # Each argument is a list.
install_packages() {
    if command -v apt-get >/dev/null; then
        local sudo=sudo apt="apt-get -qq -o DPkg::Lock::Timeout=600"
        [[ $EUID == 0 ]] && sudo=
        echo "Installing $1" >&2
        { $sudo $apt update && $sudo $apt install --no-install-recommends $1; } >&2 ||
            exit_unavailable "apt-get could not install $1"
    elif [[ -n $2 ]]; then
        local verb=create
        [[ -d $conda ]] && verb=install
        micromamba $verb --quiet --yes --prefix "$conda" --channel conda-forge $2 >&2 ||
            exit_unavailable "micromamba could not install $2"
    else
        exit_unavailable "install $1 and put it on PATH"
    fi
}

# Prints the first of the commands that is on PATH. macOS refuses injection into /usr/bin.
find_program() {
    local command path
    for command; do
        path=$(command -v "$command") || continue
        [[ $suffix == dylib && $path == /usr/bin/* ]] && continue
        echo "$path"
        return
    done
    return 1
}

# Prints the path of the first COMMAND on PATH, and installs the packages if there is none.
# Usage: provide_program "DEBIAN PACKAGES" "CONDA-FORGE PACKAGES" COMMAND...
provide_program() {
    find_program "${@:3}" && return
    install_packages "$1" "$2"
    find_program "${@:3}" || exit_unavailable "$3 is not on PATH"
}

# Usage: compile SOURCE COMPILER [FLAG...]
compile() {
    local source=bench/programs/$1 output=$target/bench/${1%.*}
    [[ $output -nt $source ]] || "$2" -O2 "$source" "${@:3}" -o "$output" >&2
    echo "$output"
}

# Usage: build PACKAGE FILE
build() {
    cargo build --quiet --release --package "$1" >&2
    echo "$target/release/$2"
}

cross_build() {
    cargo zigbuild --quiet --release --target x86_64-apple-darwin --package "$1" >&2
    echo "$target/x86_64-apple-darwin/release/$2"
}

# Usage: build_library FEATURES [REVISION]
# Builds the work tree's library, or REVISION's, which is cached.
build_library() {
    local flags=(--quiet --release --package tinymemmgr --features "$1") file=release/libtinymemmgr.$suffix
    local output=$target${1:+/bench/$1} commit
    if [[ -z ${2-} ]]; then
        cargo build "${flags[@]}" --target-dir "$output" >&2
    else
        commit=$(git rev-parse --verify --quiet "$2^{commit}") || { echo "$2 is neither a file nor a revision" >&2 && exit 2; }
        output=$target/bench/revisions/$commit$1
        if [[ ! -e $output/$file ]]; then
            sources=$(mktemp -d)
            trap 'rm -rf "$sources"' EXIT
            git archive "$commit" | tar -x -C "$sources"
            (cd "$sources" && cargo build "${flags[@]}" --target-dir "$output" >&2)
        fi
    fi
    echo "$output/$file"
}

case $1 in
workload) build tinymemmgr-workloads workload ;;
tinymemmgr) build_library "" "${2-}" ;;
tinymemmgr-16k) build_library release-16k "${2-}" ;;
direct)
    export TINYMEMMGR_PREFIX=$target/bench/engine
    engine/install.sh "$TINYMEMMGR_PREFIX" >&2
    flags=(--quiet --release --package tinymemmgr-direct --features linked --bin direct)
    # Only on x86-64 Linux does Rust link with its bundled lld, which can inline C++ into Rust.
    if [[ $(uname -sm) == "Linux x86_64" ]]; then
        TINYMEMMGR_LTO_CLANG=$(provide_program clang clangxx clang++) || exit_unavailable "$TINYMEMMGR_LTO_CLANG"
        export TINYMEMMGR_LTO_CLANG
        flags+=(-- -Clinker-plugin-lto)
    fi
    cargo rustc "${flags[@]}" >&2
    echo "$target/release/direct"
    ;;
macho-workload) cross_build tinymemmgr-workloads workload ;;
macho-tinymemmgr) cross_build tinymemmgr libtinymemmgr.dylib ;;
mimalloc | snmalloc | jemalloc | tcmalloc) bench/get-peer.sh "$1" ;;
empty) compile empty.c cc ;;
containers) compile containers.cpp c++ -std=c++17 ;;
ogre)
    pkg-config --exists OGRE || install_packages "libogre-1.12-dev pkg-config" "ogre pkg-config"
    read -ra flags <<<"$(pkg-config --cflags --libs OGRE)"
    compile ogre_scene.cpp c++ -std=c++17 "${flags[@]}" -Wl,-rpath,"$conda/lib"
    ;;
jq | perl) provide_program "$1" "$1" "$1" ;;
lua) provide_program lua5.4 lua lua5.4 lua ;;
clang) provide_program clang clangxx clang++ ;;
gcc) provide_program g++ "" g++ ;;
openttd) provide_program "openttd openttd-opengfx" "" openttd ;;
godot) provide_program godot3-server "" godot3-server ;;
wesnoth) provide_program "wesnoth-1.16-core wesnoth-1.16-data" "" wesnoth-1.16 ;;
minetest) provide_program minetest-server "" minetestserver ;;
freeciv) provide_program freeciv-server "" freeciv-server ;;
# Without its symbols, glibc's allocator cannot be distinguished from the rest of glibc.
perf)
    [[ $suffix == so ]] || exit_unavailable "perf needs Linux"
    dpkg --status libc6-dbg &>/dev/null || install_packages libc6-dbg ""
    provide_program linux-perf "" perf
    ;;
# PATH may have a launcher script for cmake and python, so each prints its executable's path.
cmake)
    cmake=$(provide_program cmake cmake cmake) || exit_unavailable "$cmake"
    echo "message(\${CMAKE_COMMAND})" >"$target/bench/where.cmake"
    "$cmake" -P "$target/bench/where.cmake" 2>&1
    ;;
python)
    python=$(provide_program python3 python python3) || exit_unavailable "$python"
    "$python" -c 'import sys; print(sys.executable)'
    ;;
*)
    echo "provide.sh: unknown name $1" >&2
    exit 2
    ;;
esac
