"""The pool serves what glibc would keep in its heap, and forwards what glibc would map."""

import pytest
from targets import KIB, MIB


@pytest.fixture
def get_routing(linux):
    """Returns "1" for each size that is pooled and "0" for each that is forwarded."""
    program = linux.build("linux/size_limit.c")
    return lambda *sizes, scenario="print_routing", env=None: linux.check(
        program, scenario, *map(str, sizes), env=env
    )


@pytest.mark.parametrize("size", [128 * KIB, 256 * KIB, 300 * KIB, 8 * MIB, 31 * MIB])
def test_a_size_is_pooled_once_a_forwarded_block_as_large_has_been_freed(get_routing, size):
    assert get_routing(127 * KIB, size, size, size - 1000, size + 64 * KIB) == "10110"


def test_a_block_above_32_mib_is_forwarded_and_does_not_raise_the_limit(get_routing):
    assert get_routing(33 * MIB, 33 * MIB, MIB) == "000"


def test_mallopt_fixes_the_limit(get_routing):
    scenario = "print_routing_with_a_threshold_of_1_mib"
    assert get_routing(900 * KIB, 2 * MIB, 2 * MIB, scenario=scenario) == "100"


@pytest.mark.parametrize("limit", [8192, 256 * KIB, 256 * KIB + 1, 4 * MIB, 32 * MIB])
def test_max_size_fixes_the_limit(get_routing, limit):
    env = {"TINYMEMMGR_MAX_SIZE": limit}
    assert get_routing(limit, limit + 1, limit + 1, limit, env=env) == "1001"
