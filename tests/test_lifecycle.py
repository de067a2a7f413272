"""Threads, forks, exits and signals, in every order."""

import pytest
from targets import IS_MAC, NATIVE, list_scenarios


def get_repeat_count(target, native_count, emulated_count):
    return str(native_count if target is NATIVE else emulated_count)


@pytest.mark.parametrize("scenario", list_scenarios("threads.c"))
def test_threads(target, scenario):
    if target.is_darwin and scenario == "a_thread_that_ends_by_a_system_call":
        pytest.skip("macOS has no public system call that ends a thread")
    target.check(target.build("threads.c"), scenario, get_repeat_count(target, 10_000, 200))


@pytest.mark.parametrize("scenario", list_scenarios("processes.c"))
def test_processes(target, scenario):
    handlers = target.build("early_handlers.c", "-shared", "-fPIC", output="libearly_handlers.so")
    target.check(target.build("processes.c", handlers), scenario, get_repeat_count(target, 100, 10))


@pytest.mark.parametrize("scenario", list_scenarios("linux/exec_lists.c"))
def test_exec_with_a_list(linux, scenario):
    linux.check(linux.build("linux/exec_lists.c"), scenario)


@pytest.mark.parametrize("scenario", list_scenarios("signals.c"))
def test_signals(target, scenario):
    if target.is_darwin and not IS_MAC and scenario == "a_handler_forks":
        pytest.skip("Darling cannot fork in a signal handler, even without the library")
    target.check(target.build("signals.c"), scenario, get_repeat_count(target, 200, 20))


def test_memory_stays_flat_in_a_short_soak(measured_target):
    program = measured_target.build("soak.c")
    assert "with nothing live" in measured_target.check(program, "0", "250000")
