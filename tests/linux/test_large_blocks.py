"""Blocks above 256 KiB cost no more faults or memory than on glibc."""

import re
from functools import partial
from statistics import geometric_mean

import pytest
from targets import KIB, MIB, list_scenarios


@pytest.fixture
def measure(glibc_target):
    return partial(glibc_target.measure, "linux/large_blocks.c")


@pytest.mark.parametrize("function", ["malloc", "calloc", "aligned_alloc", "realloc"])
def test_recurring_buffers_are_not_faulted_in_again(measure, function):
    """A round has about 2,300 pages on each of the two threads."""
    assert measure("recurring_buffers", function).faults_per_round < 600


def test_a_mapping_in_each_frame_does_not_purge_the_buffers(measure):
    """A frame has 2,048 pages."""
    assert measure("buffers_and_a_mapping_in_each_frame").faults_per_frame < 500


def test_idle_buffers_are_released_with_age(measure):
    assert measure("buffers_and_then_light_frames", 0).resident_bytes >= 6 * MIB
    assert measure("buffers_and_then_light_frames", 200).resident_bytes < 4 * MIB


@pytest.mark.parametrize("period", [0, 1, 20])
def test_temporary_buffers_do_not_hide_an_unload(measure, period):
    assert measure("unload_with_temporary_buffers", period).unreclaimable_bytes < 20 * MIB


@pytest.mark.parametrize("kind", ["aligned", "gap", "shrunk", "emptied"])
def test_an_unload_of_any_kind_is_reclaimable_at_once(measure, kind):
    assert measure("unload_below_a_temporary_buffer", kind).unreclaimable_bytes < 20 * MIB


@pytest.mark.parametrize("round_count", [1, 3])
def test_the_peaks_of_sequential_threads_do_not_add_up(measure, round_count):
    """Each of the six threads needs 40 MiB."""
    assert measure("workers_run_in_sequence", round_count).peak_bytes < 48 * MIB


def test_temporary_buffers_take_no_faults(measure):
    assert measure("video_frames").fault_count < 100


def check_against_glibc(measure, *inputs):
    """In the geometric mean over `inputs`, faults and peak are within a tenth of glibc's, plus 2 MiB.
    Returns the pool's metrics for each."""
    expected = [measure(*arguments, inject=False) for arguments in inputs]
    actual = [measure(*arguments) for arguments in inputs]
    for name, slack in ("fault_count", 512), ("peak_bytes", 2 * MIB):
        limit = geometric_mean(getattr(it, name) for it in expected) * 1.1 + slack
        assert geometric_mean(getattr(it, name) for it in actual) <= limit, name
    return actual


@pytest.mark.parametrize("scenario", ["reload_textures", "alternating_phases"])
def test_memory_freed_at_one_size_serves_another(measure, scenario):
    check_against_glibc(measure, [scenario])


@pytest.mark.parametrize("freed_size", [1, MIB, 30 * MIB], ids="after_freeing_{}".format)
@pytest.mark.parametrize("buffer_count,step", [(1, 64 * KIB), (1, 0), (2, 0), (2, 256 * KIB)])
def test_a_growing_buffer_is_as_lean_as_on_glibc(measure, buffer_count, step, freed_size):
    """On either allocator, two buffers that grow by half repeat their placement every third step, and
    the peak varies by 30% within that cycle. So the final sizes cover one cycle."""
    final_sizes = [10 * MIB, 16 * MIB, 24 * MIB]
    inputs = [("growing_buffers", buffer_count, step, freed_size, size) for size in final_sizes]
    for metrics, size in zip(check_against_glibc(measure, *inputs), final_sizes, strict=True):
        assert metrics.copied_bytes_per_buffer <= 6 * size


@pytest.mark.parametrize("size", [256 * KIB, MIB, 8 * MIB])
def test_a_sparse_calloc_stays_sparse_when_it_is_reused(glibc_target, size):
    """This relies on Linux's shared zero page: on macOS, reading an untouched page allocates it."""
    metrics = glibc_target.measure("memory_usage.c", "sparse_calloc_levels", size)
    assert metrics.peak_bytes < 2 * metrics.written_bytes + 8 * MIB


def test_untouched_pages_are_neither_resident_nor_counted(measure):
    metrics = measure("untouched_blocks")
    assert metrics.pool_bytes < 8 * MIB and metrics.peak_bytes < 8 * MIB


def test_random_calls_keep_contents_and_alignment(measure):
    assert measure("random_calls").pooled_count == 1000


@pytest.mark.parametrize("scenario", list_scenarios("linux/large_block_calls.c"))
def test_a_call_takes_at_most_twice_glibcs_instructions(native, tmp_path, scenario):
    program, profile = native.build("linux/large_block_calls.c"), tmp_path / "callgrind.out"
    options = ["--toggle-collect=run_measured_calls", f"--callgrind-out-file={profile}"]

    def count_instructions(inject):
        command = "valgrind", "--quiet", "--tool=callgrind", *options, program, scenario, "2000"
        native.check(*command, inject=inject)
        return int(re.search(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)[1])

    assert 0 < count_instructions(inject=True) <= 2 * count_instructions(inject=False)
