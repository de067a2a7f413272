"""Each module's metrics: on every target, and through the command natively."""

import html
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from cli.support import get_only_line
from modules.builds import build_game
from targets import NATIVE, QEMU_SYSROOT, ROOT, QemuTarget


@pytest.fixture
def game():
    return build_game(NATIVE)


def get_stem(path):
    return Path(path).name.partition(".")[0]


def run_profile(cli, *arguments):
    result = cli("profile", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    profile = json.loads(result.stdout)
    return profile, {get_stem(module["name"]): module for module in profile["modules"]}


@pytest.mark.parametrize("scenario", ["killed", "forks"])
def test_each_call_is_credited_to_the_module_that_made_it(target, cli, tmp_path, scenario):
    env = {"TINYMEMMGR_RECORD": tmp_path, "TINYMEMMGR_PROFILE": 1}
    result = target.run(build_game(target), scenario, env=env)
    assert result.returncode == (-9 if scenario == "killed" else 0), result.stderr
    # Under qemu, the record has the guest's path for the C library.
    symbols = ["--symbols", QEMU_SYSROOT] if isinstance(target, QemuTarget) else []
    _, modules = run_profile(cli, "--from", tmp_path, *symbols)
    # On macOS, strdup counts for the system's library.
    expected_count = 60_000 if target.is_darwin else 90_000
    assert modules["libengine"]["allocations"] == pytest.approx(expected_count, rel=0.2)
    assert modules["libaudio"]["allocations"] == pytest.approx(2000, rel=0.25)
    assert modules["libaudio"]["live_bytes"] <= 1 << 15
    assert modules["libplugin"]["live_bytes"] == pytest.approx(16_000 * 128, rel=0.25)


def test_json(cli, game):
    profile, modules = run_profile(cli, game, "known_calls")
    assert list(modules)[:3] == ["libengine", "libplugin", "libaudio"]
    assert sum(module["allocations"] for module in profile["modules"]) == profile["allocations"]
    engine = modules["libengine"]
    assert engine["share"] == engine["allocations"] / profile["allocations"] > 0.7
    sizes = {size["bytes"]: size["share"] for size in engine["typical_sizes"]}
    assert sizes == pytest.approx({48: 0.67, 320: 0.33}, abs=0.12)
    assert profile["only"][0] == "libengine"


def test_records_stay_in_the_named_directory(cli, game, tmp_path):
    for _ in range(2):
        profile, _ = run_profile(cli, "--record", "kept", game, "known_calls")
        assert profile["only"][0] == "libengine"
    assert len(list(tmp_path.glob("kept/*.record"))) == 2


def test_the_suggested_command_works(cli, game):
    result = cli("profile", "--suggest-only", "--", game, "killed")
    assert "SIGKILL" in get_only_line(result.stderr)
    arguments = shlex.split(result.stdout.splitlines()[-1].partition("try: ")[2])
    assert arguments[:4] == ["tinymemmgr", "run", "--only", "libengine"]
    result = cli(*arguments[1:], game, "blocks_cross")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_report_lists_the_modules_as_text(cli, game, tmp_path):
    shutil.copytree(game.parent, tmp_path / "copy")
    name = "<b>Rock & Roll, Please"
    shutil.move(tmp_path / "copy/game", tmp_path / "copy" / name)
    profile, modules = run_profile(cli, "--report", "page.html", f"copy/{name}", "known_calls")
    assert name in modules and profile["modules"]
    page = (tmp_path / "page.html").read_text().partition("Pooled allocations by module")[2]
    assert f">{html.escape(name)}<" in page and "libplugin" in page and "<b>" not in page


def test_a_program_that_cannot_be_profiled(cli, game):
    result = cli("profile", "--off", game, "known_calls")
    assert (result.returncode, result.stdout) == (2, "")
    assert "switched off" in get_only_line(result.stderr)


def test_only_is_repeatable_and_a_name_may_match_in_any_process(cli, game, tmp_path):
    script = tmp_path / "start.sh"
    script.write_text(f"#!/bin/sh\n{shlex.quote(str(game))} $1\nexit 3\n")
    script.chmod(0o755)
    launcher = [game] if NATIVE.is_darwin else [script]
    result = cli(
        "run", "--only", "libaudio", "--only", "libplugin", *launcher, "list_pooled_methods"
    )
    pooled = [line.split()[0] for line in result.stdout.splitlines() if " " in line]
    assert (pooled, result.stderr) == (["audio", "plugin"], "")
    assert result.returncode == (0 if NATIVE.is_darwin else 3)


def test_run_reports_a_name_that_matches_nothing_even_after_a_kill(cli, game):
    result = cli("run", "--only", "libengine,libphysics", game, "killed")
    assert result.returncode == -9
    assert "--only libphysics matches no module" in get_only_line(result.stderr)
    assert "libphysics" in cli("status").stdout


def test_on_an_ogre_scene_profile_finds_ogre_and_only_pools_nothing_else(cli):
    if not shutil.which("pkg-config") or subprocess.call(["pkg-config", "--exists", "OGRE"]):
        pytest.skip("Ogre is not installed: bench/provide.sh ogre installs it")
    scene = subprocess.check_output([ROOT / "bench/provide.sh", "ogre"], text=True).strip()
    arguments = [scene, "1", "0.1"]
    profile, everything = run_profile(cli, *arguments)
    assert profile["only"][0].startswith("libOgreMain")
    _, pooled = run_profile(cli, "--only", "libOgreMain", *arguments)
    assert list(pooled) == ["libOgreMain"]
    expected = everything["libOgreMain"]["allocations"]
    assert pooled["libOgreMain"]["allocations"] == pytest.approx(expected, rel=0.25)
    result = cli("run", "--require", "--only", "libOgreMain", *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == subprocess.check_output(arguments, text=True)
