"""Transparent huge pages."""

from functools import partial
from pathlib import Path

import pytest
from targets import MIB

MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
ENABLED, DISABLED = {"TINYMEMMGR_HUGE_PAGES": 1}, {"TINYMEMMGR_HUGE_PAGES": 0}
GLIBC_ENABLED = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@pytest.fixture
def measure(native):
    if not MODE.exists() or "[never]" in MODE.read_text():
        pytest.skip("transparent huge pages are disabled on this system")
    return partial(native.measure, "linux/huge_pages.c")


@pytest.mark.parametrize(
    "env,is_refused", [({}, True), (DISABLED, True), (ENABLED, False)], ids=["default", "0", "1"]
)
def test_a_sparse_heap_has_huge_pages_only_on_request(measure, env, is_refused):
    metrics = measure("sparse_heap", env=env)
    assert (metrics.huge_bytes == 0, metrics.refuses_huge_pages) == (is_refused, is_refused)


@pytest.mark.parametrize(
    "heap_mib,env,has_huge_pages",
    [
        (100, DISABLED, False),
        (10, ENABLED, True),
        (10, GLIBC_ENABLED, True),
        (100, GLIBC_ENABLED | DISABLED, False),
    ],
    ids=str,
)
def test_when_a_dense_heap_has_huge_pages(measure, heap_mib, env, has_huge_pages):
    assert (measure("dense_heap", heap_mib, env=env).huge_bytes > 0) == has_huge_pages


def test_what_rss_says_is_free_is_free(measure):
    assert measure("unload_with_survivors").hidden_bytes <= 2 * MIB
