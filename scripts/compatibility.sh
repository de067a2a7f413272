#!/bin/sh
# Runs other people's programs and tests on Linux, without the library and then with it. Fails
# unless the results are the same and the pool served the program.
#
# Usage: compatibility.sh [python] [git] [cargo] [node] [java] [redis] [game] [soak] [python_quick]
# The default is all but the last, and takes about 45 minutes, 30 of them for the soak.
set -eu
. "$(dirname -- "$0")/env.sh"
is_mac && fail "this needs Linux"
[ $# -gt 0 ] || set -- python git cargo node java redis game soak
cd "$root"
cargo build --quiet --release

programs=$root/tests/compatibility
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$work"' EXIT
trap 'exit 1' INT TERM

# Each check runs in an empty directory, starts its program through `$launch NAME`, where NAME is the
# executable that the pool must serve, and prints results that do not vary from run to run.

run_plain() {
    shift
    "$@"
}

run_pooled() {
    name=$1
    shift
    "$root/target/release/tinymemmgr" run --library "$library" --require="$name" -- "$@"
}

get_executable_name() {
    basename "$(readlink -f "$1")"
}

run_python_suite() {
    "$root/scripts/setup.sh" python_tests
    python=$(python3 -c 'import sys; print(sys.executable)')
    # The suite's status is 2 if a test fails, which some do on any one machine.
    # shellcheck disable=SC2016 # for the inner shell
    PYTHONMALLOC=malloc $launch "$(get_executable_name "$python")" sh -c '"$@" || [ $? = 2 ]' sh \
        "$python" -m test -j2 --timeout 900 --junit-xml "$PWD/results.xml" "$@" >log 2>&1 ||
        fail "$(tail log)"
    python3 "$programs/outcomes.py" results.xml
}

# Whether test_closerange is skipped depends on which descriptor its worker happens to inherit.
check_python() {
    run_python_suite --ignore test_closerange --fromfile "$programs/python-modules.txt"
}

check_python_quick() {
    run_python_suite test_ctypes test_threading_local test_thread test_struct
}

check_git() {
    $launch git sh "$programs/history.sh" "$root/crates/pool"
}

check_cargo() {
    $launch cargo cargo build --quiet --jobs 4 --manifest-path "$root/Cargo.toml" \
        --package tinymemmgr --target-dir "$PWD"
    cksum debug/libtinymemmgr.so
}

check_node() {
    $launch "$(get_executable_name "$(node -p process.execPath)")" node "$programs/workers.js"
}

check_java() {
    $launch java java "$programs/Workers.java"
}

run_redis_command() {
    redis-cli -h 127.0.0.1 -p "$port" "$@"
}

# Debian's Redis links jemalloc, which the library leaves in charge. Preloading glibc hides it.
check_redis() {
    port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    : >log
    LD_PRELOAD=libc.so.6 $launch "$(get_executable_name "$(command -v redis-server)")" redis-server \
        --bind 127.0.0.1 --port "$port" --pidfile "$PWD/pid" --enable-debug-command local \
        --lazyfree-lazy-user-del yes --appendonly yes --auto-aof-rewrite-min-size 4mb >log &
    launcher=$!
    until grep -q 'Ready to accept' log; do
        kill -0 "$launcher" || fail "$(tail log)"
        sleep 0.2
    done
    server=$(cat pid)
    redis-benchmark -h 127.0.0.1 -p "$port" -n 50000 -r 100000 -d 100 -P 100 -c 8 --csv \
        -t set,get,incr,lpush,rpop,sadd,hset,spop,zadd,zpopmin,lrange_100,mset >benchmark
    cut -d, -f1 benchmark
    run_redis_command flushall async
    run_redis_command debug populate 100000 key 200
    run_redis_command eval "for i = 1, 50000 do redis.call('zadd', 'z' .. i % 99, i, ('x'):rep(i % 500)) end" 0
    run_redis_command debug reload
    run_redis_command debug digest
    run_redis_command shutdown nosave
    server=
    wait "$launcher"
}

# Doom reports a timed demo as an error, so the shell turns that report into the status.
check_game() {
    HOME=$PWD PATH=$PATH:/usr/games SDL_RENDER_DRIVER=opengl $launch chocolate-doom \
        xvfb-run --auto-servernum sh -c 'chocolate-doom -iwad /usr/share/games/doom/freedoom1.wad \
            -timedemo demo1 -geometry 320x240 -nosound -nogui 2>&1 | grep -o "timed [0-9]* gametics"'
}

# It checks itself, and has no meaning without the pool.
run_soak() {
    cc -O1 -fno-builtin -pthread -Itests/programs tests/programs/soak.c -o "$work/soak" -ldl
    LD_PRELOAD=$library "$work/soak" 1800
}

compare_results() {
    for launch in run_plain run_pooled; do
        mkdir "$work/run"
        cd "$work/run"
        "check_$1" >"$work/$launch.txt"
        cd "$root"
        rm -rf "${work:?}/run"
    done
    diff "$work/run_plain.txt" "$work/run_pooled.txt" || fail "$1: the results differ"
    echo "$1: the same results on the pool: $(tail -n 1 "$work/run_pooled.txt")"
}

for check; do
    case $check in
    soak) run_soak ;;
    python | python_quick | git | cargo) compare_results "$check" ;;
    node | java | redis | game)
        scripts/setup.sh compatibility
        compare_results "$check"
        ;;
    *) fail "unknown check '$check'" ;;
    esac
done
