#!/bin/sh
# Fuzzes one target with libFuzzer, on Linux. The corpus and any failing input stay in target/fuzz.
#
# Usage: fuzz.sh calls|pool|settings [SECONDS [FILE...]]   (files are run in place of fuzzing)
set -eu
. "$(dirname -- "$0")/env.sh"
cd "$root"

name=${1-}
seconds=${2-1800}
shift $(($# < 2 ? $# : 2))
host=$(rustc --print host-tuple)
work=$root/target/fuzz
built=$work/$host/release

mkdir -p "$work/corpus/$name"
[ $# -gt 0 ] || set -- "$work/corpus/$name"
preload=
case $name in
calls) preload=$built/libtinymemmgr.so && set -- -max_len=1000 -len_control=10 "$@" ;;
pool) set -- -max_len=1000 -len_control=10 "$@" ;;
settings) set -- -max_len=3000 -dict=tests/fuzz/settings.dict "$@" ;;
*) fail "name a target: calls, pool or settings" ;;
esac

# The program exports the coverage hooks, so that they see into the injected library too.
export RUSTFLAGS="-Cdebug-assertions -Cdebuginfo=line-tables-only -Cpasses=sancov-module
    -Cllvm-args=-sanitizer-coverage-level=3 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters
    -Cllvm-args=-sanitizer-coverage-pc-table -Clink-arg=-Wl,--export-dynamic-symbol=__sanitizer_cov_*"
build() {
    cargo build --release --target "$host" --target-dir "$work" "$@"
}
build --manifest-path tests/fuzz/Cargo.toml --bin "$name"
[ -z "$preload" ] || build -p tinymemmgr

LD_PRELOAD=$preload exec "$built/$name" -max_total_time="$seconds" -print_final_stats=1 \
    -artifact_prefix="$work/$name-" "$@"
