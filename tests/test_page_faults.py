"""Memory that a program keeps reusing is not faulted in again."""

from functools import partial

import pytest


@pytest.fixture
def measure(measured_target):
    return partial(measured_target.measure, "page_faults.c")


@pytest.mark.parametrize("period_ms", [1100, 2500, 5000])
def test_periodic_bursts_stop_faulting(measure, period_ms):
    assert measure("periodic_bursts", period_ms).fault_count < 100


def test_a_heap_that_is_rebuilt_is_faulted_in_once(measure):
    assert measure("three_builds").fault_count <= 35_000


def test_impossible_requests_do_not_purge_the_pool(measure):
    assert measure("refill_after_impossible_requests").fault_count < 100


def test_resizing_a_huge_block_does_not_purge_the_pool(measure):
    assert measure("small_blocks_beside_a_growing_log").fault_count < 100
