"""The kernel work in any one call or frame is bounded, and freed memory is still released.

A cost is in units of one released page of 4 KiB, about 0.3 µs. See syscall_probe.h.
"""

import resource
from functools import partial

import pytest
from targets import MIB

# About 0.25 ms and 2 ms.
MAX_CALL_COST, MAX_FRAME_COST = 800, 6400
FRAMES_PER_SECOND = 60
# One survivor of 200 bytes in every five pages, which pins about 55 MiB of 256.
SURVIVOR_INTERVAL = 100 * resource.getpagesize() // 4096


@pytest.fixture
def measure(measured_target):
    return partial(measured_target.measure, "stutter.c")


def test_the_probe_counts_a_release(measure):
    metrics = measure("release_on_request")
    assert metrics.syscall_count > 0 and metrics.released_bytes > 12 * MIB


@pytest.mark.parametrize(
    "level_mib,block_size,survivor_interval,pause_ms,final_mib",
    [
        pytest.param(512, 200, 0, 0, 16, id="everything"),
        pytest.param(256, 200, SURVIVOR_INTERVAL, 1500, 70, id="survivors_and_a_pause"),
        pytest.param(256, 8 * MIB, 0, 1500, 16, id="large_blocks_and_a_pause"),
    ],
)
def test_frames_after_an_unload(
    measure, level_mib, block_size, survivor_interval, pause_ms, final_mib
):
    arguments = level_mib, block_size, survivor_interval, pause_ms, final_mib
    metrics = measure("frames_after_an_unload", *arguments)
    assert metrics.max_call_cost <= MAX_CALL_COST
    assert metrics.max_frame_cost <= MAX_FRAME_COST
    assert metrics.frame_count <= 3 * FRAMES_PER_SECOND


def test_a_thread_that_allocates_little_makes_no_system_call(measure):
    assert measure("audio_callbacks_after_an_unload").syscall_count == 0


@pytest.mark.parametrize("frame_mib,block_size", [(24, 200), (100, 1000), (100, 100_000)])
def test_refilling_the_same_memory_in_each_frame_costs_nothing(measure, frame_mib, block_size):
    """Successive frames differ by a few pages, so the bound is 1% of the five frames' pages."""
    limit = 5 * frame_mib * MIB // 4096 // 100
    metrics = measure("refill_in_each_frame", frame_mib, block_size)
    assert metrics.fault_count < limit and metrics.cost < limit


def test_growth_seldom_locks_the_address_space(glibc_target):
    """A call that needs the lock for writing sleeps behind any thread that is preempted in a page
    fault or a populate. The heap grows by 256 MiB."""
    metrics = glibc_target.measure("stutter.c", "grow_the_heap")
    assert metrics.populate_count == 0
    assert 0 < metrics.write_lock_count <= 64
