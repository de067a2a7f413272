"""Peak and resident memory, against the system allocator's or a fixed bound."""

from functools import partial

import pytest
from targets import KIB, MIB


@pytest.fixture
def measure(measured_target):
    return partial(measured_target.measure, "memory_usage.c")


@pytest.fixture
def get_peak_ratio(measure):
    """A scenario's peak on the pool, divided by its peak on the system allocator."""
    return lambda *arguments: (
        measure(*arguments).peak_bytes / measure(*arguments, inject=False).peak_bytes
    )


@pytest.mark.parametrize("size", [16 * KIB, 32 * KIB, 200 * KIB, 300 * KIB, MIB, 16 * MIB])
def test_small_blocks_after_large_ones_do_not_raise_the_peak(get_peak_ratio, size):
    assert get_peak_ratio("one_size_after_another", size, 256) <= 1.1


@pytest.mark.parametrize("size", [32 * KIB, 300 * KIB, 4 * MIB, 100 * MIB])
def test_large_blocks_after_small_ones_do_not_raise_the_peak(get_peak_ratio, size):
    assert get_peak_ratio("one_size_after_another", 256, size) <= 1.1


@pytest.mark.parametrize("size", [32 * KIB, MIB])
def test_pages_retained_for_reuse_do_not_raise_the_peak(get_peak_ratio, size):
    assert get_peak_ratio("large_blocks_after_many_passes", size) <= 1.1


def test_repeated_phases_do_not_add_up(measure):
    assert measure("repeated_phases").peak_bytes < 120 * MIB


def test_small_blocks_replace_large_ones_as_those_are_freed(get_peak_ratio):
    assert get_peak_ratio("buffers_become_objects") <= 1.3


def test_small_blocks_replace_large_ones_in_the_child_of_a_fork(measure):
    """Each child checks its own peak."""
    assert measure("children_of_a_busy_parent").child_count == 4


@pytest.mark.parametrize("size", [64, 256])
def test_most_of_an_unload_is_reclaimable_at_once(measure, size):
    assert measure("unload_while_allocating", size).unreclaimable_bytes < 100 * MIB


@pytest.mark.parametrize(
    "level_mib,block_size", [(30, 200), (60, 200), (60, 100 * KIB), (60, MIB), (400, 1000)]
)
def test_a_sleeping_program_holds_under_20_mib(measure, level_mib, block_size):
    assert measure("unload_and_sleep", level_mib, block_size).unreclaimable_bytes < 20 * MIB


def test_few_medium_blocks_peak_within_2_mib_of_the_system(measure):
    expected = measure("few_medium_blocks", inject=False).peak_bytes
    assert measure("few_medium_blocks").peak_bytes <= expected + 2 * MIB


def test_mostly_idle_threads_peak_below_the_leanest_peer(measure):
    """On x86-64 Linux, this workload peaks at 48 MiB on tcmalloc and at 84 MiB on jemalloc."""
    assert measure("mostly_idle_threads").peak_bytes < 24 * MIB


def test_a_survivor_pins_few_addresses(measure):
    assert measure("phases_with_survivors").added_virtual_bytes < 600 * MIB


def test_free_pages_of_sparse_slabs_do_not_raise_the_peak(measure):
    """Each of the four earlier levels pins a quarter of its 60 MiB."""
    assert measure("levels_with_survivors").peak_bytes < (60 + 4 * 15 + 30) * MIB


def test_a_block_that_grows_once_is_not_padded(get_peak_ratio):
    assert get_peak_ratio("each_grown_once") <= 1.1


def test_a_block_that_shrinks_frees_the_difference(get_peak_ratio):
    assert get_peak_ratio("each_shrunk_once") <= 1.15


def test_a_buffer_that_keeps_growing_is_seldom_copied(measure):
    assert measure("buffers_grow_in_turn").copied_bytes_per_buffer < 7 * 32 * KIB


def test_a_growing_buffer_never_moves_to_a_smaller_block(measure):
    assert measure("buffer_grows_to_the_largest_class").shrink_count == 0


def test_page_aligned_blocks_are_dense(measure):
    assert measure("page_aligned_blocks").peak_bytes < 201 * MIB


def test_pages_that_the_program_never_touches_take_no_memory(measure):
    assert measure("untouched_blocks").peak_bytes < 10 * MIB


def test_lightly_used_buffers_are_not_faulted_in_whole(get_peak_ratio):
    assert get_peak_ratio("lightly_used_buffers") <= 1.1


@pytest.mark.parametrize("size", [48 * KIB, 112 * KIB, 128 * KIB, 240 * KIB])
def test_idle_buffers_among_small_blocks_are_not_faulted_in(get_peak_ratio, size):
    assert get_peak_ratio("entities_with_idle_buffers", size) <= 1.15


@pytest.mark.parametrize("size", [8 * MIB, 32 * MIB])
def test_a_large_calloc_is_no_more_resident_than_the_systems(measure, size):
    expected = measure("sparse_callocs", size, inject=False).peak_bytes
    assert measure("sparse_callocs", size).peak_bytes <= expected + 2 * MIB


def test_a_heap_that_is_trimmed_often_is_not_prefaulted(measure):
    assert measure("frequent_trims").added_bytes < 512 * KIB


@pytest.mark.parametrize("round_count", [1, 10], ids=["few_calls", "with_caches"])
def test_the_metadata_of_exited_threads_is_released(measure, measured_target, round_count):
    """Some Macs limit a process to 2,048 threads."""
    thread_count = 2000 if measured_target.is_darwin else 4000
    assert measure("many_threads_exit", thread_count, round_count).pool_bytes < 2 * MIB


@pytest.mark.parametrize(
    "frame_count,limit_mib", [(0, 65), (150, 5)], ids=["at_once", "while_another_runs"]
)
def test_parked_threads_pin_little(measure, frame_count, limit_mib):
    assert measure("workers_park_with_scattered_blocks", frame_count).pool_bytes < limit_mib * MIB
