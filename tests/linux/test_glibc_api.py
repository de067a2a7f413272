"""glibc's tuning and reporting functions do what their callers mean."""

import re
from functools import partial
from xml.etree import ElementTree

import pytest
from targets import MIB

SOURCE = "linux/glibc_api.c"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
NEVER_TRIM = [M_TRIM_THRESHOLD, -1]


@pytest.fixture
def measure(glibc_target):
    return partial(glibc_target.measure, SOURCE)


@pytest.mark.parametrize(
    "size,options",
    [
        pytest.param(4 * MIB, [M_MMAP_THRESHOLD, 16 * MIB], id="mmap_threshold"),
        pytest.param(4 * MIB, [M_MMAP_MAX, 0, *NEVER_TRIM], id="no_mmap"),
        pytest.param(40 * MIB, [M_MMAP_MAX, 0, *NEVER_TRIM], id="no_mmap_above_the_limit"),
    ],
)
def test_a_scratch_buffer_that_glibc_would_keep_does_not_fault(measure, size, options):
    for inject in False, True:
        metrics = measure("scratch_buffer_in_each_frame", size, *options, inject=inject)
        assert metrics.fault_count < 100


@pytest.mark.parametrize(
    "options,env",
    [
        pytest.param(NEVER_TRIM, {}, id="mallopt"),
        pytest.param([], {"MALLOC_TRIM_THRESHOLD_": 1 << 30}, id="variable"),
    ],
)
def test_pages_stay_if_the_program_disables_trimming(measure, options, env):
    assert measure("two_waves", *options, env=env).fault_count < 100


def test_only_malloc_trim_releases_if_the_program_disables_trimming(measure):
    for inject in False, True:
        metrics = measure("unload_and_trim", *NEVER_TRIM, inject=inject)
        assert metrics.unreclaimable_bytes >= 80 * MIB and metrics.trimmed_bytes < 4 * MIB


def test_mallopt_returns_what_glibc_returns(glibc_target):
    command = glibc_target.build(SOURCE), "print_mallopt_results"
    assert glibc_target.check(*command) == glibc_target.check(*command, inject=False)


def parse_mallinfo(report):
    return map(int, report.split())


def parse_malloc_stats(report):
    pattern = r"Total \(incl\. mmap\):\nsystem bytes += +(\d+)\nin use bytes += +(\d+)\n"
    [totals] = re.findall(pattern, report)
    return map(int, totals)


def parse_malloc_info(report):
    root = ElementTree.fromstring(report)
    sizes = {(node.tag, node.get("type")): int(node.get("size", 0)) for node in root}
    total_bytes = sizes["system", "current"] + sizes["total", "mmap"]
    return total_bytes, total_bytes - sizes["total", "rest"] - sizes.get(("total", "fast"), 0)


# Each returns the heap's total bytes and its bytes in use.
PARSERS = {
    "mallinfo": parse_mallinfo,
    "mallinfo2": parse_mallinfo,
    "malloc_stats": parse_malloc_stats,
    "malloc_info": parse_malloc_info,
}


@pytest.mark.parametrize("function", PARSERS)
def test_a_report_includes_the_pool(glibc_target, function):
    program = glibc_target.build(SOURCE)
    for inject in False, True:
        report = glibc_target.check(program, "report_the_heap", function, inject=inject)
        total_bytes, used_bytes = PARSERS[function](report)
        assert 98 * MIB <= used_bytes <= 104 * MIB
        assert used_bytes <= total_bytes <= 140 * MIB


@pytest.mark.parametrize("function", PARSERS)
def test_a_report_costs_the_next_frame_nothing(measure, function):
    """The counted frames make 500,000 allocations."""
    expected = measure("report_in_each_frame", "none")
    metrics = measure("report_in_each_frame", function)
    assert metrics.refilled_block_count <= expected.refilled_block_count + 25_000
    assert metrics.fault_count <= expected.fault_count + 100
