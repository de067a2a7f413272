"""`tinymemmgr compare` and `tinymemmgr demo`. These check what is measured, never how fast."""

import json
import re
import signal
import subprocess

import pytest
from cli.program_files import write_executable
from cli.support import (
    HERE,
    MIB,
    PRELOAD_VARIABLE,
    TARGET,
    get_only_line,
    linux_only,
    native_only,
    run_compare,
    wait_for_exit,
    wait_until,
)
from targets import MAC_COMMAND, NATIVE

METRICS = ["wall_seconds", "cpu_seconds", "peak_bytes", "final_bytes", "metric"]
METRICS += ["system_seconds", "page_faults"]
# Sets $n to the number of runs so far, the untimed one included.
COUNT_RUNS = "n=$(($(cat n 2>/dev/null || echo 0) + 1)); echo $n > n"


def test_runs_are_interleaved_prepared_and_on_the_right_allocator(
    cli, scripted_game, rival, tmp_path
):
    cli.environment[PRELOAD_VARIABLE] = str(cli.get_library_path())
    script = 'echo "${PRELOAD##*/}" >> log'
    run_compare(
        cli, "--prepare", "echo reset >> log", "--against", rival, "--", scripted_game, script
    )
    log = (tmp_path / "log").read_text().splitlines()
    pool = cli.get_library_path().name
    assert log[::2] == ["reset"] * 7
    assert log[1::2] == [pool, "", pool, rival.name, pool, rival.name, ""]


@native_only
@pytest.mark.parametrize("ending", ["; true", "&"], ids=["waits", "leaves"])
def test_the_process_behind_a_script_is_measured(cli, scripted_game, game, ending):
    metrics, output = run_compare(cli, scripted_game, f'(launch "$0" large) {ending}', game)
    assert output["measured_process"] == "game"
    for allocator in ("system", "tinymemmgr"):
        assert 70 * MIB < metrics["peak_bytes"][allocator]["min"] < 90 * MIB
        assert 60 * MIB < metrics["final_bytes"][allocator]["min"] < 90 * MIB
        assert metrics["cpu_seconds"][allocator]["min"] > 0


def test_a_real_difference_is_distinguished_from_noise(cli, scripted_game):
    script = (
        f"{COUNT_RUNS}; echo fps: 1; echo fps: 3${{PRELOAD:+0}}.5; echo lag $((n % 2 + 900)) >&2"
    )
    real = cli("compare", "--runs=2", r"--metric=^fps: (\S+)$", scripted_game, script).stdout
    assert "771% higher" in real.split("own metric\n")[1]
    noise = cli("compare", "--runs=3", r"--metric=lag (\d+)", scripted_game, script).stdout
    assert "only noise" in noise.split("own metric\n")[1]


def test_a_wide_gap_in_two_runs_is_not_called_noise(cli, scripted_game):
    script = f'{COUNT_RUNS}; [ "$PRELOAD" ] && echo 386 || echo $((n < 3 ? 503 : 511))'
    arguments = ["compare", "--runs=2", r"--metric=\d+", scripted_game, script]
    lines = cli(*arguments).stdout.split("own metric\n")[1].splitlines()
    assert lines[1].endswith("too few runs to tell (-24% ± 50%)")


def test_each_metric_has_a_name(cli, scripted_game):
    patterns = [r"(mean): (?<fps>\d+) in (?<ms>\d+)", r"score=(\d+)"]
    arguments = [
        *(f"--metric={it}" for it in patterns),
        scripted_game,
        "echo mean: 60 in 7, score=3",
    ]
    _, output = run_compare(cli, *arguments)
    found = [(it["id"], it["name"], it["allocators"][1]["mean"]) for it in output["figures"]]
    expected = [("metric", "fps", 60), ("metric_2", "ms", 7), ("metric_3", patterns[1], 3)]
    assert [it for it in found if it[0].startswith("metric")] == expected


@native_only
@pytest.mark.parametrize("ending", [[], ["forever"]], ids=["ends", "is stopped"])
def test_faults_and_system_time_are_the_games(cli, scripted_game, game, ending):
    arguments = ["--duration=1"] * len(ending) + [
        scripted_game,
        '(launch "$0" "$@"); true',
        game,
        "mapped",
        *ending,
    ]
    metrics, _ = run_compare(cli, *arguments)
    # A fault may bring in as much as one of the game's mappings, which is 1 MiB.
    assert 80 <= metrics["page_faults"]["system"]["min"] < 25_000
    assert (
        0 < metrics["system_seconds"]["system"]["mean"] <= metrics["cpu_seconds"]["system"]["mean"]
    )


def test_variants_and_rivals_each_get_a_verdict(cli, scripted_game, rival):
    score = 'case $PRELOAD in *rival*) echo 40 ;; *) echo "${TINYMEMMGR_MAX_SIZE:-80}" ;; esac'
    flags = ["--max-size=640", "--variant", "--max-size 320", "--against", rival, r"--metric=\d+"]
    metrics, _ = run_compare(cli, *flags, scripted_game, score)
    changes = {
        name: [row["difference"]["change"], *((it["name"], it["change"]) for it in row["against"])]
        for name, row in metrics["metric"].items()
        if name != "system"
    }
    assert changes == {
        "tinymemmgr": [7, (rival.name, 15)],
        "tinymemmgr --max-size 320": [3, ("tinymemmgr", -0.5), (rival.name, 7)],
        rival.name: [-0.5],
    }
    text = cli("compare", "--runs=2", *flags, scripted_game, score).stdout
    assert "against tinymemmgr: 50% lower (± 0.0%)" in text


@linux_only
def test_pairs_run_at_once_on_one_core(cli, tmp_path):
    # Past the untimed run, each side waits for the other at a pipe, and tells it its cores.
    cores = "grep Cpus_allowed_list /proc/self/status"
    meet = (
        f'if [ "${PRELOAD_VARIABLE}" ]; then {cores} >pipe; else cat pipe >>log; {cores} >>log; fi'
    )
    script = f"[ -p pipe ] || exec mkfifo pipe; {meet}"
    metrics, output = run_compare(cli, "--pairs", "--prepare=echo >>turns", "sh", "-c", script)
    cores = [line.split()[1] for line in (tmp_path / "log").read_text().splitlines()]
    assert cores[::2] == cores[1::2] and len(cores) == 4 and all(it.isdigit() for it in cores)
    assert output["is_paired"] and "wall_seconds" not in metrics
    assert metrics["cpu_seconds"]["tinymemmgr"]["difference"]["margin"] > 0
    assert (tmp_path / "turns").read_text() == "\n" * 3


@pytest.mark.parametrize("pairs", [[], ["--pairs"]], ids=["in turn", "in pairs"])
def test_a_rival_that_crashes_loses_only_its_own_runs(cli, scripted_game, rival, tmp_path, pairs):
    script = "case $PRELOAD in *rival*) mkdir once || kill -SEGV $$ ;; esac"
    flags = ["--json", "--runs=3", "--against", rival, "--report=page.html", *pairs]
    result = cli("compare", *flags, scripted_game, script)
    output = json.loads(result.stdout)
    [failure] = output["failures"]
    assert result.returncode == 2 and rival.name in failure and "SIGSEGV" in failure
    system, pool, crashed = (len(row["values"]) for row in output["figures"][0]["allocators"])
    assert min(system, pool) >= 3 and crashed == 1
    assert all(it in (tmp_path / "page.html").read_text() for it in ("SIGSEGV", "profiled run"))


@pytest.mark.parametrize("during", ["a run", "--prepare"])
@pytest.mark.parametrize("end", ["kill -TERM ${COMMAND_PID-$PPID}; exec sleep 60", "exit 3"])
def test_a_comparison_that_ends_early_reports_its_finished_runs(
    cli, scripted_game, tmp_path, during, end
):
    script = f"{COUNT_RUNS}; [ $n -lt 6 ] || {{ {end}; }}"
    arguments = (
        [scripted_game, script]
        if during == "a run"
        else [f"--prepare={script}", scripted_game, ":"]
    )
    result = cli("compare", "--report=page.html", *arguments)
    assert result.returncode == 2 and "of 2 interleaved runs each" in result.stdout
    cause = "interrupted" if "TERM" in end else "exit status: 3"
    assert cause in result.stdout.splitlines()[1] and cause in (tmp_path / "page.html").read_text()


def test_duration_ends_a_game_and_all_that_it_started(cli, scripted_game, game, tmp_path):
    script = 'launch "$0" 60 forever & echo $! >> pids; wait'
    metrics, _ = run_compare(cli, "--duration=1", r"--metric=^\d+", scripted_game, script, game)
    if TARGET is NATIVE:
        assert set(metrics) == set(METRICS) - {"wall_seconds"}
    assert metrics["metric"]["tinymemmgr"]["values"] == [60, 60]
    assert all(wait_for_exit(int(pid)) for pid in (tmp_path / "pids").read_text().split())


@native_only
def test_an_interruption_leaves_nothing_running(cli, scripted_game, game, tmp_path):
    script = '{ launch "$0" idle deaf & echo $!; } > out; wait'
    arguments = cli.build_command("compare", scripted_game, script, game)
    out = write_executable(tmp_path / "out", "")
    with subprocess.Popen(arguments, cwd=tmp_path, env=cli.environment) as process:
        assert wait_until(
            lambda: len(out.read_text().split()) == len(["pid", "idle", "deaf", "ready"])
        )
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 2
    assert wait_for_exit(
        int(next(argument for argument in out.read_text().split() if argument.isdigit()))
    )


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("exit 1", "so did a run on the system allocator. If the program normally ends that way"),
        ('[ -z "$PRELOAD" ]', "but a run on the system allocator succeeded"),
        ('[ "$PRELOAD" ] && exit 1; exit 3', "a run on the system allocator with exit status: 3"),
    ],
    ids=["both fail", "the pool fails", "they differ"],
)
def test_a_failed_run_shows_its_output_and_the_systems_result(cli, scripted_game, script, cause):
    result = cli("compare", scripted_game, f"echo quitting; echo no such level >&2; {script}")
    assert (result.returncode, result.stdout) == (2, "")
    *output, message = result.stderr.splitlines()
    assert output == ["quitting", "no such level"]
    assert "exit status: 1" in message and cause in message
    assert ("--ignore-failure" in message) == (script == "exit 1")


def test_ignore_failure_accepts_only_the_systems_own_status(cli, scripted_game):
    _, output = run_compare(cli, "--ignore-failure", scripted_game, "exit 1")
    assert (output["runs"], output["failures"]) == (2, [])
    script = '[ "$PRELOAD" ] && kill -SEGV $$; exit 1'
    result = cli("compare", "--ignore-failure", scripted_game, script)
    assert (result.returncode, result.stdout) == (2, "") and "SIGSEGV" in result.stderr


def test_the_output_opens_with_a_summary(cli, scripted_game):
    script = 'ms=${PRELOAD:+10}; printf "t=%s\\n" ${ms:-20} ${ms:-20} ${ms:-20}${PRELOAD:+0}'
    arguments = ["compare", "--runs=2", r"--frames=t=(\d+)", scripted_game, script]
    summary, *table = cli(*arguments).stdout.splitlines()
    assert re.search(r"^tinymemmgr is better in [^;]*median frame \(50% lower\)", summary)
    assert re.search(r"; it is worse in [^;]*worst frame \(400% higher\)", summary)
    assert "Worst frame" in table and not {"System time", "Page faults"} & set(table)
    assert {"System time", "Page faults"} <= set(
        cli(*arguments[:1], "-v", *arguments[1:]).stdout.splitlines()
    )


def test_the_summary_says_how_many_more_runs_would_decide(cli, scripted_game):
    # The system gives 11, 9 and 10, and the pool 8, 9 and 10. That gap needs 16 runs.
    script = f"{COUNT_RUNS}; set -- 0 11 8 9 9 10 10; shift $((n - 1)); echo $1"
    _, output = run_compare(cli, r"--metric=(?<fps>\d+)", scripted_game, script, runs=3)
    assert "fps (about 13 more)" in output["summary"].split("More runs are needed")[1]


@native_only
@pytest.mark.parametrize("is_stopped", [False, True])
def test_final_memory_has_a_verdict_only_if_the_game_was_still_running(cli, game, is_stopped):
    arguments = ["--duration=0.3", game, "idle", "forever"] if is_stopped else [game, "steady"]
    metrics, _ = run_compare(cli, *arguments)
    row = metrics["final_bytes"]["tinymemmgr"]
    assert row["mean"] > 0 and (row["difference"] is not None) == is_stopped


def test_paired_means_are_those_that_each_verdict_used(cli, scripted_game, rival):
    # Each pair has its own level, as on a machine whose speed drifts.
    script = "case $PRELOAD in '') echo $(cat n)00 ;; *) echo $(cat n)01 ;; esac"
    flags = ["--runs=2", "--pairs", f"--prepare={COUNT_RUNS}", "--against", rival, r"--metric=\d+"]
    table = cli("compare", *flags, scripted_game, script).stdout.split("own metric\n")[1]
    rows = [line.split()[:2] for line in table.split("\n\n")[0].splitlines()]
    assert [name for name, _ in rows] == [
        "system",
        "tinymemmgr",
        rival.name,
        "tinymemmgr",
        "system",
        rival.name,
    ]
    means = [float(mean) for _, mean in rows]
    assert [subject - base for base, subject in zip(means[::2], means[1::2])] == [1, 0, 1]


@pytest.mark.parametrize(
    ("command", "refused"),
    [("compare", "off stats count"), ("demo", "off stats count"), ("profile", "off"), ("run", "")],
)
def test_help_lists_no_flag_that_is_then_refused(cli, command, refused):
    listed = set(re.findall(r"^ +--([\w-]+)", cli(command, "--help").stdout, re.MULTILINE))
    assert {"off", "stats", "count", "zero"} - listed == set(refused.split())


def test_on_macos_memory_is_never_shown_as_zero(darwin, tmp_path):
    """Darling reports no footprint, and a Mac a real one."""
    game = darwin.build(HERE / "game.c", output="cli/game")
    arguments = [MAC_COMMAND, "compare", "--runs=2", game, "steady"]
    table = darwin.run(*arguments, inject=False, env={"XDG_DATA_HOME": tmp_path}).stdout
    assert re.search(r"Peak memory\n  (unavailable|system +[1-9])", table), table


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--metric=fps"], "printed nothing"),
        (["--metric=(1,234)"], '"1,234"'),
        (["--metric=("], "--metric"),
        (["--duration=0"], "more than 0"),
        (["--duration=soon"], "--duration"),
        (["--runs=1"], "--runs"),
        (["--prepare=exit 4"], "--prepare failed"),
        (["--against=gone.so"], "gone.so"),
        (["--stats"], "slows the pool"),
        (["--off"], "switched off"),
        (["--variant=--off"], "switched off"),
        (["--variant=--count"], "slows the pool"),
        (["--variant=max-size=512"], "expected flags"),
        (["--pairs", "--duration=1"], "cannot be used with"),
    ],
)
def test_a_comparison_that_would_mislead_is_refused(cli, game, flags, cause):
    result = cli("compare", *flags, game, "1,234")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@linux_only
def test_an_allocator_that_would_not_be_in_use_is_refused(cli, game, overlay, variant):
    assert "does not replace malloc" in cli("compare", "--against", overlay, game).stderr
    assert "statically linked" in get_only_line(cli("compare", variant("static")).stderr)
    hidden = cli("compare", "--runs=2", "sh", "-c", '"$0" large; true', variant("static"))
    assert (hidden.returncode, hidden.stdout) == (2, "")
    assert f"the game was not pooled: {variant('static')}" in get_only_line(hidden.stderr)


def test_demo_compares_the_built_in_game(cli, tmp_path):
    result = cli("demo", "--runs=2", "--report=demo.html")
    assert result.returncode == 0, result.stderr
    headings = re.findall(r"^(\S.*)\n  ", result.stdout, re.MULTILINE)
    assert headings == ["CPU time", "Peak memory", "Memory in the menu", "Worst frame"]
    page = (tmp_path / "demo.html").read_text()
    assert "Did it help?" in page and "Frame time in ms" in page
