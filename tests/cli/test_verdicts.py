"""What the command says of a run is true of the game, and not of the shell that started it."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from cli.program_files import (
    ARM64E,
    build_32_bit_elf,
    build_macho,
    build_universal,
    write_executable,
)
from cli.support import (
    HERE,
    MIB,
    TARGET,
    get_only_line,
    linux_only,
    native_only,
    write_script,
)
from targets import IS_MAC, MAC_COMMAND, NATIVE

DROPPING_LINES = {
    "exec": 'LD_PRELOAD=libm.so.6 exec "$1"',
    "child": 'LD_PRELOAD=libm.so.6 "$1"; basename "$1" >/dev/null',
    "unset": 'unset LD_PRELOAD; exec "$1"',
    "env": 'exec env -i "$1"',
    "bash": """exec bash -c 'LD_PRELOAD= "$0" & wait' "$1\"""",
}


@linux_only
@pytest.mark.parametrize("way", DROPPING_LINES)
def test_a_script_that_drops_the_library_is_detected_by_every_subcommand(cli, game, tmp_path, way):
    start = write_script(tmp_path / "start.sh", 'cd "$(dirname "$0")"', DROPPING_LINES[way])
    for arguments, status in [(["compare"], 2), (["profile"], 2), (["run", "--require"], 125)]:
        result = cli(*arguments, start, game)
        assert result.returncode == status and "--only" not in result.stdout
        assert f"the game was not pooled: {game}" in result.stderr
        assert "no longer in LD_PRELOAD" in result.stderr

    assert cli("run", start, game).stderr == ""
    assert not cli.get_last_launch()["is_pooled"] and "game" not in cli.list_pooled()
    assert cli("status").stdout.splitlines()[1].startswith(f"  the game was not pooled: {game}")


@linux_only
@pytest.mark.parametrize("way", ["execve", "execl", "execle", "execlp", "fork"])
def test_a_launcher_that_drops_the_library_is_detected(cli, game, way):
    launcher = NATIVE.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    result = cli("run", "--require", launcher, way, game)
    assert (result.returncode, result.stdout) == (125, "ready\n")
    assert f"the game was not pooled: {game}" in result.stderr and "no longer in" in result.stderr


@linux_only
def test_a_game_that_no_record_mentions_is_found_by_its_cpu_time(cli, game):
    launcher = NATIVE.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    for subcommand in ("compare", "profile"):
        result = cli(subcommand, launcher, "posix_spawn", game, "busy")
        assert result.returncode == 2 and f"was not seen to be pooled: {game}" in result.stderr


@linux_only
def test_a_missing_record_is_distinguished_from_a_game_that_cannot_be_pooled(cli, game, variant):
    cli("run", "sh", "-c", 'ulimit -f 0; exec "$0"', game)
    assert "the game was not seen to be pooled" in cli("status", "-n1").stdout
    cli("run", "sh", "-c", 'exec "$0"', variant("static"))
    status = cli("status", "-n1").stdout
    assert "the game was not pooled" in status and "statically linked" in status


@linux_only
def test_the_game_is_listed_first_whatever_else_its_script_starts(cli, game, tmp_path):
    helper = shutil.copy(game, tmp_path / "crash-reporter")
    lines = ['dirname "$0"', '"$1" small', 'env -i "$2"', "env -i /bin/true"]
    result = cli("run", "--require", write_script(tmp_path / "start.sh", *lines), game, helper)
    assert (result.returncode, result.stderr) == (0, "")
    status = cli("status").stdout.splitlines()
    assert status[1].startswith(f"  the game was pooled: {game}")
    assert any(line.startswith(f"  not pooled: {helper}") for line in status)


@pytest.mark.parametrize("is_shell", [False, pytest.param(True, marks=linux_only)])
def test_a_process_is_listed_once_under_its_last_executable(cli, game, is_shell):
    launcher = TARGET.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    shell = ["sh", "-c", "PATH=/none:/nor/here:${0%/*} exec game"]
    cli("run", *(shell if is_shell else [launcher, "inherit"]), game)
    [process] = cli.get_last_launch()["processes"]
    assert process["program"].endswith(str(game)) and process["is_pooled"]
    [earlier] = process["earlier"]
    assert earlier["program"].endswith("sh" if is_shell else launcher.name)


@linux_only
def test_a_failed_exec_does_not_change_the_recorded_program(cli):
    arguments = ["bash", "-c", "shopt -s execfail; exec ./missing; exit 0"]
    assert cli("run", "--require", *arguments).returncode == 0
    assert cli.list_pooled() == ["bash"]


@pytest.mark.parametrize("flags", [[], ["--require=game"]], ids=["exec", "wait"])
def test_a_launch_within_a_launch_counts_for_both(cli, game, flags):
    launcher = TARGET.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    result = cli("run", *flags, launcher, "inherit", cli.path, "run", game)
    assert (result.returncode, result.stderr) == (0, "")
    launches = json.loads(cli("status", "--json").stdout)["launches"]
    assert [launch["is_pooled"] for launch in launches] == [True, True]


@pytest.mark.parametrize("way", ["execve", "fork", "posix_spawn"])
def test_on_macos_a_launcher_that_drops_the_library_is_detected(darwin, tmp_path, way):
    launcher = darwin.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    game = darwin.build(HERE / "game.c", output="cli/game")
    arguments = [MAC_COMMAND, "run", "--require", launcher, way, game]
    result = darwin.run(*arguments, inject=False, env={"XDG_DATA_HOME": tmp_path})
    assert (result.returncode, result.stdout) == (125, "ready\n")
    assert f"the game was not pooled: {game}" in result.stderr and "no longer in" in result.stderr


def test_the_peak_is_true_while_the_game_runs_and_after_a_kill(cli, game):
    def get_peak():
        return cli.get_last_launch()["processes"][0]["peak_pool_bytes"]

    with cli.start("run", game, "small", "forever") as process:
        running = get_peak()
        process.send_signal(signal.SIGTERM)
    assert 80 * MIB <= running == get_peak() < 90 * MIB


@linux_only
def test_the_game_is_found_after_more_processes_than_the_directory_holds(cli, game, tmp_path):
    early = shutil.copy(game, tmp_path / "early")
    lines = ['"$2"', "for _ in $(seq 1500); do /bin/echo; done", '"$1"; true']
    start = write_script(tmp_path / "start.sh", *lines)
    result = cli("run", "--require=game", start, game, early)
    assert (result.returncode, result.stderr) == (0, "")
    assert {"early", "game"} <= set(cli.list_pooled()) and len(
        cli.get_last_launch()["processes"]
    ) <= 1024


@pytest.mark.parametrize("is_behind_script", [False, True])
# Darling resolves symlinks in `_NSGetExecutablePath`, so the name of the link is lost.
@pytest.mark.parametrize("name", [pytest.param("play", marks=native_only), "bin/play", "game"])
def test_require_takes_a_link_for_its_file_and_the_other_way_round(
    cli, scripted_game, game, is_behind_script, name
):
    arguments = (
        [scripted_game, "cd bin && (launch ./play); true"] if is_behind_script else ["bin/play"]
    )
    (cli.directory / "bin").mkdir()
    (cli.directory / "bin/play").symlink_to(game)
    result = cli("run", f"--require={name}", *arguments)
    assert (result.returncode, result.stderr) == (0, "")


@linux_only
@pytest.mark.parametrize("kind", ["static", "32-bit"])
def test_a_launcher_that_cannot_be_pooled_passes_the_pool_on(cli, game, steam_chain, kind):
    arguments = [shutil.copy(steam_chain[0], cli.directory / "AppRun"), *steam_chain[1:], game]
    if kind == "32-bit":
        arguments = [
            write_executable(cli.directory / "AppRun", build_32_bit_elf(launches=True)),
            game,
        ]
        try:
            subprocess.run(arguments, check=True, capture_output=True)
        except OSError:
            pytest.skip("this kernel runs no 32-bit programs")
    assert cli("run", *arguments).stdout == "ready\n"
    assert cli.get_last_launch()["is_pooled"] and cli.list_pooled() == ["game"]
    for flag in ("--require", "--require=game"):
        result = cli("run", flag, *arguments)
        assert (result.returncode, result.stderr) == (0, "")
    assert cli("compare", "--runs=2", *arguments).returncode == 0
    assert cli("profile", *arguments).returncode == 0


def test_status_shows_all_of_a_history_that_the_first_version_wrote(cli):
    """The archive has six launches by version 0.1.0, and what its own `status --json` printed."""
    cli.home.mkdir(parents=True)
    subprocess.run(["tar", "-xzf", HERE / "history-0.1.0.tar.gz", "-C", cli.home], check=True)
    before = json.loads((cli.home / "status.json").read_text())["launches"]
    now = json.loads(cli("status", "--json", "--last=9").stdout)["launches"]
    text = cli("status", "--last=9").stdout
    assert len(now) == 6
    for old, new in zip(before, now, strict=True):
        assert all(old[key] == new[key] for key in ("program", "started_at", "is_pooled"))
        assert old["problem"] is None or old["problem"] in text
        programs = [it for last in new["processes"] for it in (*last.pop("earlier", []), last)]
        assert sorted(programs, key=str) == sorted(old["processes"], key=str)


@pytest.mark.parametrize(
    "arguments",
    [["run", "--stats", "out.json"], ["run", "--require", "play"], ["profile", "--zero", "0"]],
)
@pytest.mark.parametrize("exists", [False, True])
def test_a_value_without_its_equals_sign_gets_a_hint(cli, game, arguments, exists):
    *_, flag, value = arguments
    if exists:
        (cli.directory / value).write_text("{}")
    result = cli(*arguments, game)
    assert result.returncode in (2, 127) and f"type {flag}={value}" in get_only_line(result.stderr)


def test_wine_is_never_reported_as_a_pooled_game(cli, scripted_game, game):
    wine = shutil.copy(game, cli.directory / "wine64")
    assert "it is Wine" in cli("doctor", wine).stdout
    assert "it is Wine" in get_only_line(cli("run", wine, "cmd.exe").stderr)
    for arguments in ([wine, "cmd.exe"], [scripted_game, '(launch "$0" small); true', wine]):
        result = cli("run", "--require", *arguments)
        assert result.returncode == 125 and "it is Wine" in get_only_line(result.stderr)
        assert not cli.get_last_launch()["is_pooled"]


def test_in_a_build_the_subject_is_the_build_tool(cli, scripted_game, game):
    cmake = shutil.copy(scripted_game, cli.directory / "cmake")
    linker = shutil.copy(game, cli.directory / "x86_64-linux-gnu-ld.bfd")
    script = '(launch "$0" small); (launch "$1" $2); true'
    assert cli("run", "--require", cmake, script, linker, game).returncode == 0
    assert re.match(r"  the build was pooled: .*/cmake ", cli("status").stdout.splitlines()[1])
    cli("run", cmake, script, linker, game, "small")
    assert re.match(r"  the game was pooled: .*/game ", cli("status").stdout.splitlines()[1])


def test_on_macos_a_child_that_cannot_load_the_library_is_explained(darwin, tmp_path):
    launcher = darwin.build(HERE / "dropping_launcher.c", output="cli/dropping_launcher")
    script = write_executable(tmp_path / "script", "#!/bin/sh\n")
    # The runner's own shell may lack the arm64e slice that Apple's has.
    game = darwin.build(HERE / "game.c", output="cli/game").read_bytes()
    universal = build_universal(build_macho(ARM64E), game)
    shell = "/bin/sh" if IS_MAC else write_executable(tmp_path / "sh", universal)
    options = {"inject": False, "env": {"XDG_DATA_HOME": tmp_path}}
    for program, reason in [(shell, "it has an arm64e slice"), (script, "it is a script")]:
        darwin.run(MAC_COMMAND, "run", launcher, "inherit", program, input="", **options)
        status = darwin.run(MAC_COMMAND, "status", "-n1", **options).stdout
        assert f"was not passed on, since {reason}" in status
