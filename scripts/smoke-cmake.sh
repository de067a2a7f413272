#!/bin/sh
# Has cmake configure and build a C and C++ project and run a script, with and without the pool.
# Fails unless the results are the same and the pool served cmake itself.
#
# Usage: smoke-cmake.sh [TINYMEMMGR]
# The argument is an installed command to test. By default this checkout's is built.
set -eu
. "$(dirname -- "$0")/env.sh"
"$root/scripts/setup.sh" cmake
[ $# -gt 0 ] || (cd "$root" && cargo build --quiet --release)
tinymemmgr=${1:-$root/target/release/tinymemmgr}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
project=$root/tests/cmake-project

# Kitware's macOS build has the hardened runtime, so the test runs a copy without it.
if is_mac && ! "$tinymemmgr" doctor cmake >/dev/null; then
    cp -R "$(dirname -- "$(readlink "$tools/bin/cmake")")/.." "$work/cmake"
    codesign --force --sign - "$work/cmake/bin/cmake"
    PATH=$work/cmake/bin:$PATH
fi

run_plain() {
    "$@"
}

run_pooled() {
    "$tinymemmgr" run --require=cmake -- "$@"
}

for launch in run_plain run_pooled; do
    $launch cmake -S "$project" -B "$work/build" -G Ninja >"$work/log"
    $launch cmake --build "$work/build" >>"$work/log"
    {
        cat "$work/build/build.ninja"
        "$work/build/greeter"
        $launch cmake -P "$project/hashes.cmake" 2>&1
    } >"$work/$launch.txt"
    rm -rf "$work/build"
done
diff "$work/run_plain.txt" "$work/run_pooled.txt" || fail "the results differ"
echo "cmake gave the same results on the pool"
