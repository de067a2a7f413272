"""The three ways to start a program on the pool, each as a command line for the system's shell."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from cli.program_files import create_bundle
from cli.support import write_script
from targets import IS_MAC, MAC_COMMAND, ROOT


@pytest.fixture
def run_shell(darwin, real_programs, tmp_path):
    """Runs a command line in a directory that has the files of a release and a game."""
    darwin.require_runner()
    for path in darwin.library, MAC_COMMAND, ROOT / "scripts/tinymemmgr-run.sh":
        shutil.copy(path, tmp_path)
    create_bundle(tmp_path / "Some Game.app", darwin.build("darwin/launcher.c"), "game")
    for name, path in real_programs.items():
        (tmp_path / name).symlink_to(path)
    if not IS_MAC:
        write_tool_stubs(darwin, tmp_path)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_DATA_HOME": tmp_path / "data"}
    return lambda line: darwin.check("/bin/sh", "-c", line, inject=False, env=env, cwd=tmp_path)


def write_tool_stubs(darwin, directory):
    """A Mach-O runner has Linux's tools and no Xcode, so zig is its compiler and archiver."""
    zig = darwin.c_compiler[: darwin.c_compiler.index("cc")]
    commands = {"cc": darwin.c_compiler, "c++": darwin.cxx_compiler}
    for name, command in (commands | {tool: [*zig, tool] for tool in ("ar", "ranlib")}).items():
        write_script(directory / name, f'exec {shlex.join(command)} "$@"')
    write_script(directory / "sw_vers", "echo 11.5")
    for name in "install_name_tool", "vm_stat":
        write_script(directory / name, "exit 1")
    write_script(
        directory / "uname",
        "case $1 in -[mp]) echo x86_64 ;; -r) echo 20.6.0 ;; *) echo Darwin ;; esac",
    )


def test_the_variable_on_the_games_command_line(run_shell, tmp_path):
    game = '"Some Game.app/Contents/MacOS/game"'
    assert run_shell(game) == "plain unset\n"
    output = run_shell(f'DYLD_INSERT_LIBRARIES="$PWD/libtinymemmgr.dylib" {game}')
    assert output == f"pooled {tmp_path}/libtinymemmgr.dylib\n"


def test_the_wrapper_script_on_a_bundle(run_shell, tmp_path):
    output = run_shell('./tinymemmgr-run.sh "Some Game.app"')
    assert output.startswith("pooled ") and output.endswith(f"{tmp_path}/libtinymemmgr.dylib\n")


def test_a_cmake_configure_and_build(run_shell, tmp_path):
    shutil.copytree(ROOT / "tests/cmake-project", tmp_path / "project")
    for arguments, programs in [
        ("-S project -B build -G Ninja", {"cmake"}),
        ("--build build", {"cmake", "ninja"}),
    ]:
        run_shell(f"tinymemmgr run --require cmake {arguments}")
        launch = json.loads(run_shell("tinymemmgr status --json"))["launches"][0]
        pooled = [process for process in launch["processes"] if process["is_pooled"]]
        assert programs <= {Path(process["program"]).name for process in pooled}
    assert run_shell("build/greeter").endswith(" 5050\n")
