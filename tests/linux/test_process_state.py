"""The pool's effect on the process: threads, mappings, scheduling, core files and privileges."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest


@pytest.fixture
def program(native):
    return native.build("linux/process_state.c")


@pytest.mark.parametrize("scenario", ["no_thread_is_started", "releases_do_not_split_mappings"])
def test_process_state(native, program, scenario):
    native.check(program, scenario)


def test_a_thread_that_only_frees_returns_its_blocks(native, program):
    native.check(program, "a_consumer_thread_caches_under_4_mib", "2000000")


def test_a_high_priority_thread_does_not_spin_on_a_lock(native, program):
    if native.check(program, "priority_inversion_on_one_core") == "not permitted\n":
        pytest.skip("this user may not set real-time priorities")


def test_a_core_file_has_the_live_blocks_and_little_more(native, program, tmp_path):
    pattern = Path("/proc/sys/kernel/core_pattern").read_text()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
    if "/" in pattern or pattern.startswith(("|", "@")) or hard_limit == 0:
        pytest.skip("this system does not write core files to the working directory")

    def enable_core_files():
        resource.setrlimit(resource.RLIMIT_CORE, (hard_limit, hard_limit))

    def dump_core(inject):
        options = {"inject": inject, "cwd": tmp_path, "preexec_fn": enable_core_files}
        assert native.run(program, "abort_with_a_mib_live", **options).returncode == -signal.SIGABRT
        [path] = tmp_path.iterdir()
        contents = path.read_bytes()
        path.unlink()
        return contents

    pooled = dump_core(True)
    assert b"L" * 3000 in pooled
    assert len(pooled) < len(dump_core(False)) + (2 << 20)


def test_a_privileged_program_ignores_settings(native, tmp_path):
    """The loader ignores LD_PRELOAD there, so the program links the library. The kernel marks
    setuid and setgid programs alike."""
    flags = ["-Wl,--no-as-needed", native.library, f"-Wl,-rpath,{native.library.parent}"]
    program = shutil.copy(native.build("linux/process_state.c", *flags, output="linked"), tmp_path)
    stats = tmp_path / "stats.json"

    def run_and_report():
        env = {"TINYMEMMGR_OFF": 1, "TINYMEMMGR_STATS": stats}
        output = native.check(program, "print_privilege_and_pooling", inject=False, env=env)
        wrote_stats = stats.exists()
        stats.unlink(missing_ok=True)
        return [*(word == "1" for word in output.split()), wrote_stats]

    assert run_and_report() == [False, False, True]
    groups = {65534} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if groups:
        os.chown(program, -1, groups.pop())
        os.chmod(program, 0o2750)
    is_privileged, is_pooled, wrote_stats = run_and_report()
    if not is_privileged:
        pytest.skip("this user cannot make a setgid program here")
    assert is_pooled and not wrote_stats
