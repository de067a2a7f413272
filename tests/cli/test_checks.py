"""`tinymemmgr doctor` with no program, and the quick checks before a first launch."""

import json
import shutil
import signal
import subprocess

import lief
import pytest
from cli.program_files import write_executable
from cli.support import (
    HERE,
    TARGET,
    get_only_line,
    linux_only,
    list_pooled_programs,
    native_only,
    set_quarantine,
)
from targets import IS_MAC, MAC_COMMAND, NATIVE

# Each way to break the library, with the check that must notice and what it must say.
# A name in capitals is for broken_library.c, and any other is a function that will do nothing.
FAULTS = {
    "CRASHES": ("loads", "SIGSEGV"),
    "SERVES_NOTHING": ("serves", "is not the pool's"),
    "posix_memalign": ("serves", "posix_memalign returned null"),
    "free": ("foreign", "never got a freed block back"),
    "BREAKS_FORK": ("fork", "SIGABRT"),
}


def build_stub_library(fault, target=TARGET):
    flags = ["-shared", "-fPIC", f"-D{fault}"]
    return target.build(HERE / "broken_library.c", *flags, output=f"cli/{fault}.so")


def build_broken_library(fault, directory):
    """A copy of the real library, with the fault."""
    if fault == "SERVES_NOTHING":
        return build_stub_library(fault)
    library = lief.ELF.parse(NATIVE.library)
    if fault.isupper():
        library.add_library(str(build_stub_library(fault)))
    else:
        no_op = library.get_dynamic_symbol("tinymemmgr_injected_owns")
        library.get_dynamic_symbol(fault).value = no_op.value
    library.write(str(directory / "broken.so"))
    return directory / "broken.so"


def parse_checks(result):
    """Each check's outcome and reason, on the first slice."""
    output = json.loads(result.stdout)
    assert result.returncode == (0 if output["works"] else 1)
    return {it["id"]: (it["outcome"], it.get("reason")) for it in reversed(output["checks"])}


def list_pass_markers(cli):
    return {file.name: file.stat().st_mtime_ns for file in cli.home.glob("checked/*")}


@native_only
def test_every_check_passes_whatever_the_users_settings(cli, tmp_path):
    (tmp_path / "records").mkdir()
    env = {"TINYMEMMGR_OFF": "1", "TINYMEMMGR_RECORD": "records", "PATH": ""}
    found = parse_checks(cli("doctor", "--json", env=env))
    assert {"loads", "serves", "foreign", "threads", "fork", "footprint"} <= found.keys()
    assert set(found.values()) <= {("passed", None), ("skipped", "it needs macOS 14")}
    assert not list((tmp_path / "records").iterdir())
    text = cli("doctor").stdout
    assert all(f"  {outcome:9}{id} " in text for id, (outcome, _) in found.items())
    assert text.endswith("Works:   yes\n")


@linux_only
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_library_is_not_injected_and_the_game_runs(cli, game, fault):
    (check, reason), library = (
        FAULTS[fault],
        ["--library", build_broken_library(fault, cli.directory)],
    )
    outcome, why = parse_checks(cli("doctor", "--json", *library))[check]
    assert outcome == "failed" and reason in why

    for _ in range(2):
        result = cli("run", *library, game)
        assert (result.returncode, result.stdout) == (0, "ready\n")
        assert f'"{check}" check' in get_only_line(result.stderr) and reason in result.stderr
    assert cli.get_last_launch()["processes"] == [] and list_pass_markers(cli) == {}

    required = cli("run", "--require", *library, game)
    assert (required.returncode, required.stdout) == (125, "")
    [obstacle] = json.loads(cli("doctor", "--json", *library, game).stdout)["obstacles"]
    assert obstacle["id"] == "failed-check"


@linux_only
def test_a_library_that_keeps_its_memory_fails_the_full_check_alone(cli, game):
    library = ["--library", build_broken_library("malloc_trim", cli.directory)]
    found = parse_checks(cli("doctor", "--json", *library))
    assert {id for id, (outcome, _) in found.items() if outcome != "passed"} == {
        "footprint",
        "footprint-fork",
    }
    assert cli("run", "--require", *library, game).returncode == 0


def test_a_library_that_hangs_times_out(cli, game):
    def ignore_alarms():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)

    result = cli("run", "--library", build_stub_library("HANGS"), game, preexec_fn=ignore_alarms)
    assert result.stdout == "ready\n" and "hung" in get_only_line(result.stderr)


@pytest.mark.parametrize("contents", [None, b"", b"not a library" * 100])
def test_an_invalid_library_fails_and_the_rest_is_skipped(cli, tmp_path, contents):
    if contents is not None:
        write_executable(tmp_path / "library", contents)
    found = parse_checks(cli("doctor", "--json", "--library", "library"))
    assert found.pop("loads")[0] == "failed"
    assert {outcome for outcome, _ in found.values()} == {"skipped"}


def test_a_pass_is_cached_until_the_file_changes(cli, game, tmp_path):
    library = shutil.copy(cli.get_library_path(), tmp_path)
    assert cli("run", "--library", library, game).stderr == ""
    first = list_pass_markers(cli)
    assert len(first) == 1 and len(cli.get_last_launch()["processes"]) == 1
    assert cli("run", "--library", library, game).stderr == ""
    assert list_pass_markers(cli) == first and cli.list_pooled() == ["game"]

    shutil.copy(build_stub_library("CRASHES"), library)
    result = cli("run", "--library", library, game)
    assert result.stdout == "ready\n" and "check" in get_only_line(result.stderr)


@linux_only
def test_the_checks_children_do_not_meet_a_requirement(cli, variant, tmp_path):
    result = cli("run", "--require", "--record=records", variant("own-malloc"))
    assert (result.returncode, len(list_pass_markers(cli))) == (125, 1)
    assert list_pooled_programs(tmp_path / "records") == []


@native_only
def test_a_quarantined_library_is_left_out(cli, scripted_game, tmp_path):
    library = shutil.copy(cli.get_library_path(), tmp_path)
    set_quarantine(library, "0083")
    result = cli("run", "--library", library, scripted_game, 'echo "[$PRELOAD]"')
    assert result.stdout == "[]\n" and "quarantine" in get_only_line(result.stderr)
    assert "quarantine" in parse_checks(cli("doctor", "--json", "--library", library))["loads"][1]


@pytest.fixture
def mac_cli(darwin, tmp_path):
    """The macOS command, natively or through the Mach-O runner."""

    def run(*arguments, before=()):
        env = {"XDG_DATA_HOME": tmp_path}
        return darwin.run(*before, MAC_COMMAND, *arguments, inject=False, env=env)

    return run


@pytest.mark.skipif(IS_MAC, reason="a Mac is held to more, in test_real_mac.py")
def test_the_checks_under_apples_dyld_and_libmalloc(mac_cli):
    found = parse_checks(mac_cli("doctor", "--json"))
    for check in ("loads", "serves", "foreign", "zones", "threads", "fork", "objective-c"):
        assert found[check] == ("passed", None)


@pytest.mark.parametrize("fault", ["CRASHES", "SERVES_NOTHING"])
def test_a_broken_dylib_is_not_injected_and_the_game_runs(mac_cli, darwin, fault):
    game = darwin.build(HERE / "game.c", output="cli/game")
    assert mac_cli("run", "--require", game).returncode == 0
    result = mac_cli("run", "--library", build_stub_library(fault, darwin), game)
    assert (result.returncode, result.stdout) == (0, "ready\n")
    assert f'"{FAULTS[fault][0]}" check' in get_only_line(result.stderr)


def test_on_macos_an_interrupt_arrives_once_however_it_was_sent(mac_cli, darwin):
    program = darwin.build(HERE / "interrupted.c", output="cli/interrupted")
    ways = ["group", "parent", "group", "parent"]
    result = mac_cli("run", "--require", program, *ways, before=[program, "lead"])
    assert (result.stdout, result.stderr) == ("1\n" * len(ways), "")


def test_on_macos_a_kill_of_the_waiting_command_ends_the_program(mac_cli, darwin):
    program = darwin.build(HERE / "interrupted.c", output="cli/interrupted")
    assert mac_cli("run", "--require", program, "orphan").stdout == "started\n"


def test_a_check_that_times_out_once_is_retried(cli):
    library = ["--library", build_stub_library("STARTS_SLOWLY")]
    assert parse_checks(cli("doctor", "--json", *library))["loads"] == ("passed", None)
    assert (cli.directory / "started").exists()


@linux_only
def test_the_footprint_check_fails_if_advice_has_no_effect(cli, sandbox):
    arguments = [sandbox, "ignore-advice", cli.path, "doctor", "--json"]
    result = subprocess.run(arguments, env=cli.environment, capture_output=True, check=False)
    found = parse_checks(result)
    assert found["serves"] == ("passed", None) and found["footprint"][0] == "failed"
