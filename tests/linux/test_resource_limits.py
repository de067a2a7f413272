"""System calls that fail or are forbidden, and resource limits."""

import dataclasses
import resource
from typing import NamedTuple

import pytest
from targets import AARCH64

LIMITS = {"addresses": resource.RLIMIT_AS, "data": resource.RLIMIT_DATA}


class SyscallReport(NamedTuple):
    pooled_percent: int
    call_count: int
    release_count: int
    page_size: int


def run_with_syscall_wrapper(target, **env):
    output = target.check(target.build("linux/system_calls.c"), env=env)
    return SyscallReport(*map(int, output.split()))


def create_qemu_target(*options):
    return dataclasses.replace(AARCH64, runner=[*AARCH64.runner, *options])


@pytest.mark.parametrize("is_permanent", [False, True], ids=["once", "permanently"])
def test_each_system_call_fails_in_turn(native, is_permanent):
    pooled_percents = {
        run_with_syscall_wrapper(
            native, FAIL_FROM=call, FAIL_TO=1 << 30 if is_permanent else call
        ).pooled_percent
        for call in range(1, run_with_syscall_wrapper(native).call_count + 1)
    }
    # One failure alone costs nothing, since the pool has a second way to map.
    assert (min(pooled_percents), max(pooled_percents)) == (0 if is_permanent else 100, 100)


def test_a_wrapper_of_system_calls_may_allocate(linux):
    assert run_with_syscall_wrapper(linux, ALLOCATE=1).pooled_percent == 100


def test_a_wrapper_of_dladdr_may_allocate(native):
    wrapper = native.build("linux/dladdr_wrapper.c", "-shared", "-fPIC", output="dladdr.so")
    env = {"LD_PRELOAD": f"{wrapper}:{native.library}"}
    native.check(native.build("linux/process_state.c"), "no_thread_is_started", env=env)


def test_without_address_hints_everything_is_forwarded(linux):
    assert run_with_syscall_wrapper(linux, IGNORE_HINTS=1).pooled_percent == 0


def test_39_address_bits_are_enough():
    assert run_with_syscall_wrapper(create_qemu_target("-R", str(1 << 39))).pooled_percent == 100


@pytest.mark.parametrize("page_size", [4 << 10, 16 << 10, 64 << 10])
def test_only_whole_free_pages_are_released(page_size):
    report = run_with_syscall_wrapper(create_qemu_target("-p", str(page_size)))
    assert (report.page_size, report.pooled_percent) == (page_size, 100)
    assert report.release_count > 0


@pytest.mark.parametrize("scenario", ["only_what_glibc_needs", "free_keeps_errno"])
def test_under_a_filter(native, scenario):
    native.check(native.build("linux/sandbox.c"), scenario)


@pytest.mark.parametrize("when", ["from_the_start", "later"])
@pytest.mark.parametrize("call", ["mremap", "madvise", "munmap"])
def test_a_filter_fails_a_call(native, call, when):
    assert native.check(native.build("linux/sandbox.c"), "a_call_fails", call, when) == "100\n"


@pytest.mark.parametrize("limit", LIMITS)
def test_starting_under_a_limit(native, limit):
    def set_limit():
        resource.setrlimit(LIMITS[limit], (256 << 20, 256 << 20))

    native.check(
        native.build("linux/resource_limits.c"), "a_large_block_fits", preexec_fn=set_limit
    )


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_allows_about_as_much_as_on_glibc(native, limit):
    command = native.build("linux/resource_limits.c"), "exhaust_memory_and_recover", limit
    assert int(native.check(*command)) >= int(native.check(*command, inject=False)) - 2


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(
    "scenario",
    [
        "freed_small_blocks_are_unmapped_for_a_large_one",
        "freed_large_blocks_are_unmapped_for_a_larger_one",
        "a_trim_frees_address_space_for_a_mapping",
        "freed_large_blocks_are_unmapped_for_a_mapping",
        "the_limit_is_lowered_and_raised",
    ],
)
def test_under_a_limit(native, scenario, limit):
    native.check(native.build("linux/resource_limits.c"), scenario, limit)


def test_a_foreign_block_in_a_hole_of_the_range_is_forwarded(native):
    native.check(native.build("linux/resource_limits.c"), "a_foreign_block_lies_in_a_hole")


def test_locking_all_memory(native):
    command = native.build("linux/resource_limits.c"), "lock_all_memory"
    *expected, plain_kib = native.check(*command, inject=False).split()
    if expected[0] != "0":
        pytest.skip("this user may not lock even a small program")
    *outcomes, pooled_kib = native.check(*command).split()
    assert outcomes == expected
    assert int(pooled_kib) < int(plain_kib) + 2048
