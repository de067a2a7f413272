"""Drives the `tinymemmgr` command as a user would, in a home of its own."""

import json
import os
import re
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from cli.program_files import create_bundle, write_executable
from targets import DARWIN, MAC_COMMAND, NATIVE, ROOT, TIMEOUT_SECONDS

HERE = Path(__file__).parent
REAL_MAC_PROGRAMS = ROOT / ".tools/macos"
# With TINYMEMMGR_TEST_MACHO_COMMAND=1, these tests run the macOS command through the Mach-O runner.
TARGET = DARWIN if os.environ.get("TINYMEMMGR_TEST_MACHO_COMMAND") else NATIVE
COMMAND = ROOT / "target/release/tinymemmgr" if TARGET is NATIVE else MAC_COMMAND
PRELOAD_VARIABLE = TARGET.injection_variable
FRAME_METRICS = ["frame_median_seconds", "frame_p99_seconds", "frame_worst_seconds", "hitches"]
MIB = 1 << 20

linux_only = pytest.mark.skipif(TARGET.is_darwin, reason="needs Linux and its programs")
native_only = pytest.mark.skipif(TARGET is not NATIVE, reason="the Mach-O runner cannot do this")


class Cli:
    def __init__(self, path, directory):
        self.path, self.directory = path, directory
        self.home = directory / "data/tinymemmgr"
        self.environment = {**os.environ, "XDG_DATA_HOME": str(self.home.parent)}

    def build_command(self, *arguments):
        return [*([] if TARGET is NATIVE else TARGET.runner), self.path, *arguments]

    def __call__(self, *arguments, env=None, text=True, **options):
        return subprocess.run(
            self.build_command(*arguments),
            cwd=self.directory,
            env=self.environment | (env or {}),
            capture_output=True,
            text=text,
            timeout=120,
            check=False,
            **options,
        )

    @contextmanager
    def start(self, *arguments, **options):
        """Enters once the game has printed "ready", and kills it if the test fails."""
        arguments = self.build_command(*arguments)
        options |= {"env": self.environment, "stdout": subprocess.PIPE}
        with subprocess.Popen(arguments, **options) as process:
            try:
                assert b"ready\n" in iter(process.stdout.readline, b"")
                yield process
                process.wait(TIMEOUT_SECONDS)
            finally:
                process.kill()

    def get_library_path(self):
        return Path(self("library-path").stdout.removesuffix("\n"))

    def get_last_launch(self):
        """What `status` says about the last launch."""
        return json.loads(self("status", "--json").stdout)["launches"][0]

    def list_pooled(self):
        """The names of the programs that the pool served in the last launch."""
        processes = self.get_last_launch()["processes"]
        return [Path(process["program"]).name for process in processes if process["is_pooled"]]


def run_compare(cli, *arguments, runs=2):
    """Returns each metric's rows by allocator, and the whole JSON output."""
    result = cli("compare", "--json", f"--runs={runs}", *arguments)
    assert result.returncode == 0, result.stderr
    output = json.loads(result.stdout)
    by_name = {
        metric["id"]: {row["name"]: row for row in metric["allocators"]}
        for metric in output["figures"]
    }
    return by_name, output


def get_frame_metrics(metrics, allocator):
    return [metrics[metric][allocator]["mean"] for metric in FRAME_METRICS]


def write_script(path, *lines):
    return write_executable(path, "\n".join(["#!/bin/sh", *lines, ""]))


def list_pooled_programs(directory):
    """The names of the programs that the pool served, by the records in `directory`."""
    source = (ROOT / "crates/protocol/src/record.rs").read_text().partition("pub struct Record")[2]
    before, path_size = re.match(r"(?s)(.*?)pub program: \[AtomicU8; (\d+)\]", source).groups()
    assert re.findall(r"pub (\w+):", source.partition("pub program:")[2])[0] == "served_blocks"
    layout = f"={8 * before.count(': AtomicU64')}x{path_size}sQ"
    records = [struct.unpack_from(layout, file.read_bytes()) for file in directory.glob("*.record")]
    return [Path(os.fsdecode(path.rstrip(b"\0"))).name for path, served in records if served]


def set_quarantine(path, flags):
    value = f"{flags};00000000;Safari;"
    if not hasattr(os, "setxattr"):
        subprocess.run(["xattr", "-w", "com.apple.quarantine", value, path], check=True)
        return
    try:
        os.setxattr(path, "user.com.apple.quarantine", value.encode())
    except OSError:
        pytest.skip("this file system has no extended attributes")


def get_only_line(text):
    [line] = text.splitlines()
    return line


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def wait_for_exit(pid):
    """Returns whether the process exits before the timeout. A zombie has exited."""

    def get_state():
        arguments = ["ps", "-o", "stat=", "-p", str(pid)]
        return subprocess.run(arguments, capture_output=True, text=True, check=False).stdout.strip()

    return wait_until(lambda: get_state()[:1] in ("", "Z"))


def check_steam_bundle_launch(darwin, directory, launcher, variables):
    """Checks a macOS launcher, natively or through the Mach-O runner."""
    game = darwin.build(HERE / "game.c", output="cli/game")
    overlay = darwin.build(HERE / "overlay.c", "-shared", "-fPIC", output="cli/overlay.so")
    app = create_bundle(directory / "Sam's Game.app", game, "Rock & Roll")
    (directory / "records").mkdir()
    variables = variables | {
        "STEAM_DYLD_INSERT_LIBRARIES": f"{shutil.copy(overlay, directory / 'steam overlay')}:",
        "TINYMEMMGR_RECORD": directory / "records",
    }
    output = darwin.check(*launcher, app, "level 1", "", inject=False, env=variables)
    assert output == "overlay\nlevel 1\n\nready\n"
    assert list_pooled_programs(directory / "records") == ["Rock & Roll"]
