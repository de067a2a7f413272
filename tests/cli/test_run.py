"""`tinymemmgr run` and `tinymemmgr status`."""

import json
import os
import plistlib
import re
import shutil
import signal
import subprocess

import pytest
from cli.program_files import (
    build_32_bit_elf,
    build_macho,
    build_pe,
    create_bundle,
    write_executable,
)
from cli.support import (
    PRELOAD_VARIABLE,
    get_only_line,
    linux_only,
    list_pooled_programs,
    native_only,
    wait_for_exit,
    wait_until,
)

# `run` either becomes the program or waits for it, and both must be invisible.
with_and_without_exec = pytest.mark.parametrize("flags", [[], ["--require"]], ids=["exec", "wait"])


@with_and_without_exec
def test_arguments_pass_through_and_nothing_is_printed(cli, game, flags):
    arguments = [b"two words", b"", b"--require", b"--", b'it\'s "$x" *', b"\xff\xfe", b"-h"]
    result = cli("run", *flags, game, *arguments, text=False)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == b"\n".join([*arguments, b"ready\n"])
    assert cli.list_pooled() == ["game"]


@with_and_without_exec
def test_input_directory_and_status_pass_through(cli, scripted_game, tmp_path, flags):
    result = cli("run", *flags, "--", scripted_game, "cat; pwd; exit 42", input="typed\n")
    assert (result.returncode, result.stdout) == (42, f"typed\n{tmp_path}\n")
    assert "scripted_game" in cli.list_pooled()


@linux_only
@with_and_without_exec
def test_a_command_keeps_the_name_that_it_was_given(cli, flags):
    assert cli("run", *flags, "sh", "-c", 'echo "$0"; cat', input="").stdout == "sh\n"
    assert "cat" in cli.list_pooled()


@with_and_without_exec
def test_variables_may_precede_the_program(cli, scripted_game, overlay, flags):
    variables = [
        "A=b = c",
        "EMPTY=",
        f"PATH={scripted_game.parent}",
        f"{PRELOAD_VARIABLE}={overlay}",
    ]
    script = 'echo "$A|${EMPTY-unset}|$0"'
    result = cli("run", *flags, *variables, "HOME=/none", scripted_game.name, script, "B=1")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("overlay\n") and result.stdout.endswith("\nb = c||B=1\n")
    assert "scripted_game" in cli.list_pooled()


def test_variables_may_precede_a_compared_or_profiled_program(cli, scripted_game):
    arguments = ["LEVEL=3", scripted_game, '[ "$LEVEL" = 3 ] && echo ok >>log']
    assert cli("compare", "--runs=2", *arguments).returncode == 0
    assert cli("profile", *arguments).returncode == 0
    assert (cli.directory / "log").read_text() == "ok\n" * 6


def test_a_variable_is_not_taken_for_the_program_nor_kept_in_the_history(cli, game):
    assert cli("run", "--require", shutil.copy(game, cli.directory / "a=b")).returncode == 0
    assert "no program follows" in get_only_line(cli("run", "PASSWORD=hunter2").stderr)
    assert cli("run", "PASSWORD=hunter2", "no-such-game").returncode == 127
    assert "hunter2" not in cli("status", "--json").stdout


@with_and_without_exec
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_reaches_the_program_and_shows_in_the_status(cli, game, flags, sent):
    with cli.start("run", *flags, game, "idle", "forever") as process:
        assert cli.get_last_launch()["is_running"]
        [pooled] = cli.get_last_launch()["processes"]
        process.send_signal(sent)
        assert process.wait(10) == -sent
    assert pooled["is_pooled"]
    assert wait_for_exit(pooled["pid"])


@linux_only
@with_and_without_exec
@pytest.mark.parametrize("ignored", ["", "trap '' PIPE HUP;"])
def test_ignored_signals_and_descriptors_are_inherited_exactly(cli, flags, ignored):
    def capture_state(*launcher):
        script = f'{ignored} "$@" grep -E "Sig(Ign|Blk)" /proc/self/status; "$@" ls /dev/fd/ <&-'
        arguments = ["sh", "-c", script, "sh", *launcher]
        return subprocess.check_output(arguments, env=cli.environment, text=True)

    assert capture_state(cli.path, "run", *flags) == capture_state()
    assert cli.list_pooled() == ["ls"]


@pytest.mark.parametrize("form", [plistlib.FMT_XML, plistlib.FMT_BINARY])
@pytest.mark.parametrize("spelling", ["{}", "{}/", "./{}"])
def test_a_bundle_starts_the_executable_that_it_names(cli, game, tmp_path, form, spelling):
    create_bundle(tmp_path / "Sam's Game.app", game, "réal", form)
    result = cli("run", spelling.format("Sam's Game.app"), "level 1")
    assert (result.stdout, result.stderr) == ("level 1\nready\n", "")
    assert cli.list_pooled() == ["réal"]


def build_info_plist(name="Café", declared="UTF-8", key="CFBundleExecutable"):
    body = f"<dict><key>{key}</key><string>{name}</string></dict>"
    return f'<?xml version="1.0" encoding="{declared}"?>\n<plist version="1.0">{body}</plist>\n'


INFO_PLISTS = {
    "utf-16": build_info_plist(declared="UTF-16").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + build_info_plist()).encode("utf-16-be"),
    "utf-32": build_info_plist(declared="UTF-32").encode("utf-32"),
    "utf-32 big-endian": ("\ufeff" + build_info_plist()).encode("utf-32-be"),
    "utf-8 with a mark": build_info_plist().encode("utf-8-sig"),
    "latin-1": build_info_plist(declared="ISO-8859-1").encode("latin-1"),
    "mac roman": build_info_plist(declared="macintosh").encode("mac-roman"),
    "trailing nul": build_info_plist().encode() + b"\0",
    "trailing text": build_info_plist().encode() + b"</dict> left over",
    "old style": b'{ CFBundleExecutable = "Caf\\U00e9"; }',
    "old key": build_info_plist(key="NSExecutable").encode(),
    "other case": build_info_plist("CAFé").encode(),
}


@pytest.mark.parametrize("form", INFO_PLISTS)
def test_a_bundle_is_read_as_core_foundation_reads_it(cli, game, tmp_path, form):
    app = create_bundle(tmp_path / "Game.APP", game, "Café")
    (app / "Contents/Info.plist").write_bytes(INFO_PLISTS[form])
    result = cli("run", "--require", "Game.APP")
    assert (result.returncode, result.stdout, result.stderr) == (0, "ready\n", "")


@pytest.mark.parametrize(
    "info", [plistlib.dumps({}), build_info_plist("").encode(), b"<plist><", None]
)
def test_a_bundle_that_names_no_executable_has_one_of_its_own_name(cli, game, tmp_path, info):
    file = (
        create_bundle(tmp_path / "Some Game 1.2.app", game, "Some Game 1.2") / "Contents/Info.plist"
    )
    file.write_bytes(info) if info else file.unlink()
    assert cli("run", "--require", "Some Game 1.2.app").returncode == 0


@linux_only
@pytest.mark.parametrize("damage", ["none left", "out of bounds", "cut off"])
def test_a_program_without_valid_section_headers_is_pooled(cli, game, tmp_path, damage):
    contents = bytearray(game.read_bytes())
    if damage == "cut off":
        del contents[-100:]
    else:
        contents[0x28:0x30] = bytes(8) if damage == "none left" else b"\x7f" * 8
    result = cli("run", "--require", write_executable(tmp_path / "packed", bytes(contents)))
    assert (result.returncode, result.stderr) == (0, "")


@linux_only
@pytest.mark.parametrize(
    "contents",
    [
        "#!/usr/bin/perl -w\r\nprint 7;\r\n",
        "printf 7; exit\n\0\1\2",
        "#!/usr/bin/env -S sh -e\nprintf 7",
    ],
)
def test_an_odd_script_that_the_system_starts_is_pooled(cli, tmp_path, contents):
    result = cli("run", "--require", write_executable(tmp_path / "start", contents))
    assert (result.returncode, result.stdout, result.stderr) == (0, "7", "")


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (b"", "Info.plist is empty"),
        (b"<plist><dict><key>", "not a valid property list"),
        (plistlib.dumps({}), "has no CFBundleExecutable"),
        (plistlib.dumps({"CFBundleExecutable": "gone"}), '"gone"'),
    ],
    ids=["empty", "damaged", "no key", "no file"],
)
def test_a_broken_bundle_is_explained(cli, game, tmp_path, info, cause):
    (create_bundle(tmp_path / "Game.app", game) / "Contents/Info.plist").write_bytes(info)
    for command, status in [("run", 126), ("doctor", 2)]:
        result = cli(command, "Game.app")
        assert result.returncode == status
        assert cause in get_only_line(result.stderr)
        assert not re.search(r"[A-Z][a-z]+[A-Z]\w*\b ?[({]", result.stderr.split("plist")[-1])


@linux_only
@pytest.mark.parametrize("earlier", [None, "", ":{0}", "{0}::{0}:", "{0} {1}"])
def test_other_libraries_stay_and_no_entry_is_empty_or_repeated(cli, overlay, earlier):
    ours = cli("run", "printenv", PRELOAD_VARIABLE).stdout.strip()
    environment = (
        {}
        if earlier is None
        else {PRELOAD_VARIABLE: earlier.format(overlay, cli.get_library_path())}
    )
    result = cli("run", "sh", "-c", f"printenv {PRELOAD_VARIABLE}; true", env=environment)
    *loaded, listed = result.stdout.splitlines()
    assert listed == (f"{ours}:{overlay}" if earlier else ours)
    assert loaded == (["overlay"] * 3 if earlier else [])
    assert "printenv" in cli.list_pooled()


def test_it_works_from_directories_that_the_loader_cannot_list(cli, scripted_game, game, tmp_path):
    odd = tmp_path / 'Sam\'s "games": $HOME'
    odd.mkdir()
    cli.path = shutil.copy(cli.path, odd)
    cli.environment["XDG_DATA_HOME"] = str(odd)
    script = 'cd / && (launch "$0"); true'
    result = cli("run", "--require=game", scripted_game, script, shutil.copy(game, odd))
    assert (result.returncode, result.stdout, result.stderr) == (0, "ready\n", "")


@linux_only
def test_the_game_behind_steams_own_programs_is_the_one_judged(cli, game, steam_chain):
    result = cli("run", *steam_chain, game)
    assert (result.stdout, result.stderr) == ("ready\n", "")
    assert cli.get_last_launch()["program"] == str(game)
    assert cli.list_pooled() == ["game"]


@linux_only
def test_a_game_under_proton_starts_without_the_pool(cli, tmp_path, steam_chain):
    proton = write_executable(tmp_path / "proton", f'#!/bin/sh\necho "[${PRELOAD_VARIABLE}]"')
    exe = write_executable(tmp_path / "game.exe", build_pe())
    result = cli("run", *steam_chain, proton, "waitforexitandrun", exe)
    assert result.stdout == "[]\n"
    assert "Windows program" in get_only_line(result.stderr)


@linux_only
@pytest.mark.parametrize(
    ("kind", "reason"), [("static", "statically linked"), ("sanitized", "sanitizer")]
)
def test_a_program_that_cannot_be_pooled_starts_after_one_line(cli, variant, kind, reason):
    result = cli("run", variant(kind), env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.returncode, result.stdout) == (0, "ready\n")
    assert reason in get_only_line(result.stderr)
    assert reason in cli("status").stdout

    required = cli("run", "--require", variant(kind))
    # A static program may be a launcher, so it has to run first.
    assert (required.returncode, required.stdout) == (125, "ready\n" * (kind == "static"))
    assert reason in get_only_line(required.stderr)


@linux_only
def test_a_32_bit_program_keeps_its_status_even_as_a_child(cli, tmp_path):
    old = write_executable(tmp_path / "old", build_32_bit_elf())
    try:
        subprocess.run([old], check=False)
    except OSError:
        pytest.skip("this kernel runs no 32-bit programs")
    direct = cli("run", old)
    assert direct.returncode == 7
    assert "32-bit" in get_only_line(direct.stderr)
    assert cli("run", "sh", "-c", "./old; echo $?").stdout == "7\n"


@linux_only
def test_require_fails_for_a_program_with_its_own_malloc(cli, variant):
    assert cli("run", variant("own-malloc")).returncode == 0
    assert "no small allocation reached it" in cli("status").stdout
    result = cli("run", "--require", variant("own-malloc"))
    assert (result.returncode, result.stdout) == (125, "ready\n")
    assert "no small allocation reached it" in get_only_line(result.stderr)


def test_require_can_name_the_process_that_matters(cli, scripted_game, game):
    script = [scripted_game, f'unset {PRELOAD_VARIABLE}; "$0"; true', game]
    assert cli("run", "--require=scripted_game", *script).returncode == 0
    result = cli("run", "--require=game", *script)
    assert result.returncode == 125
    assert "in game: the library was not loaded" in result.stderr


def test_the_status_comes_through_if_our_parent_ignores_its_children(cli, game):
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    result = cli("run", "--require", game, "idle", "crash", preexec_fn=ignore_children)
    assert (result.returncode, result.stderr) == (-signal.SIGKILL, "")


def test_require_is_not_met_by_an_earlier_run(cli, game):
    assert cli("run", "--require", "--record", "figures", game).returncode == 0
    result = cli("run", "--require", "--record", "figures", "--off", game)
    assert result.returncode == 125
    assert "switched off" in get_only_line(result.stderr)


def test_each_setting_has_a_flag(cli, scripted_game, tmp_path):
    flags = ["--off=no", "--zero", "--max-size", "512", "--children=1", "--check", "--count"]
    flags += ["--huge-pages=0", "--release-delay-ms=7", "--record=r", "--stats=s.json"]
    result = cli("run", *flags, scripted_game, "env", env={"TINYMEMMGR_MAX_SIZE": "64"})
    expected = ["OFF=no", "ZERO=1", "MAX_SIZE=512", "CHILDREN=1", "CHECK=1", "COUNT=1"]
    expected += ["HUGE_PAGES=0", "RELEASE_DELAY_MS=7"]
    expected += [f"RECORD={tmp_path}/r", f"STATS={tmp_path}/s.json"]
    assert {f"TINYMEMMGR_{setting}" for setting in expected} <= set(result.stdout.splitlines())
    assert json.loads((tmp_path / "s.json").read_text())["pooled_allocations"] > 0


@pytest.mark.parametrize("flag", ["--max-size=1k", "--zero=2", "--requier"])
def test_a_bad_flag_is_refused_and_shows_in_the_status(cli, game, flag):
    result = cli("run", flag, game)
    assert (result.returncode, result.stdout) == (2, "")
    assert flag.split("=")[0] in cli.get_last_launch()["problem"]


@pytest.mark.parametrize(
    ("contents", "mode", "cause"),
    [
        ("#!/bin/sh\n", 0o644, "chmod +x"),
        ("#!/bin/sh\r\necho\r\n", 0o755, "carriage returns"),
        ("#!/bin/sh\recho\r", 0o755, "carriage returns"),
        ("#!/usr/bin/env bash\r\necho\r\n", 0o755, "carriage returns"),
        ("#!/no/such/shell\n", 0o755, "/no/such/shell does not exist"),
    ],
)
def test_a_script_that_cannot_start_is_explained(cli, tmp_path, contents, mode, cause):
    write_executable(tmp_path / "start.sh", contents).chmod(mode)
    result = cli("run", "./start.sh")
    assert result.returncode == 126
    assert cause in get_only_line(result.stderr)


@pytest.mark.parametrize("name", ["no-such-game", "./no\nsuch\x1b[2Jgame"])
def test_a_missing_program_is_127(cli, name):
    result = cli("run", name)
    assert result.returncode == 127
    assert "\x1b" not in get_only_line(result.stderr) + cli("status").stdout


@linux_only
def test_a_mac_program_on_linux_is_named_as_such(cli, tmp_path):
    result = cli("run", "--require", write_executable(tmp_path / "game", build_macho()))
    assert "it is a macOS program" in get_only_line(result.stderr)


def test_a_missing_library_does_not_stop_the_program(cli, game):
    result = cli("run", "--library", "gone", game)
    assert (result.returncode, result.stdout) == (0, "ready\n")
    assert "gone" in get_only_line(result.stderr)


def test_a_huge_program_is_not_read(cli, game, tmp_path):
    huge = shutil.copy(game, tmp_path / "huge")
    os.truncate(huge, 1 << 30)
    # The first launch also checks the library.
    cli("run", game)
    with cli.start("run", huge) as process:
        usage = os.wait4(process.pid, 0)[2]
    assert usage.ru_minflt + usage.ru_majflt < 2000
    assert cli.list_pooled() == ["huge"]


def test_status_keeps_the_last_launches_without_their_arguments(cli, game, tmp_path):
    assert "No launches yet" in cli("status").stdout
    for _ in range(22):
        cli("run", game, "--password=hunter2")
    cli("run", "--off", game)
    launches = json.loads(cli("status", "--json", "--last=99").stdout)["launches"]
    assert [launch["is_pooled"] for launch in launches] == [False] + [True] * 19
    assert re.search(f"  the game was pooled: .*{re.escape(str(game))} .pid ", cli("status").stdout)
    kept = [file for file in cli.home.rglob("*") if file.is_file()]
    assert not any(b"hunter2" in file.read_bytes() for file in kept)


@native_only
def test_old_launches_go_but_a_users_own_records_stay(cli, scripted_game, game, tmp_path):
    many = [scripted_game, 'for _ in $(seq 40); do (launch "$0"); done', game]
    cli("run", "--record=mine", *many)
    cli("run", *many)
    assert len(cli.list_pooled()) > 40
    for _ in range(20):
        cli("run", game)
    assert wait_until(lambda: len(list((cli.home / "launches").iterdir())) == 20)
    assert len(list_pooled_programs(tmp_path / "mine")) > 40


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "without calling exit()"), (["--require"], "SIGSEGV")]
)
def test_status_says_that_a_game_ended_abnormally(cli, game, flags, expected):
    assert cli("run", *flags, game, "idle", "segfault").returncode == -signal.SIGSEGV
    assert expected in cli.get_last_launch()["abnormal_end"]
    advice = cli("status").stdout.splitlines()[2]
    assert expected in advice and "--off" in advice

    assert cli("run", *flags, game).returncode == 0
    assert cli.get_last_launch()["abnormal_end"] is None
    with cli.start("run", *flags, game, "idle", "forever") as process:
        assert cli.get_last_launch()["abnormal_end"] is None
        process.terminate()


def test_status_sees_a_crash_that_a_script_hides(cli, scripted_game, game):
    assert cli("run", scripted_game, '(launch "$0" small segfault); true', game).returncode == 0
    assert "without calling exit()" in cli.get_last_launch()["abnormal_end"]
