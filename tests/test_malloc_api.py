import pytest
from targets import list_scenarios


@pytest.mark.parametrize("scenario", list_scenarios("malloc_api.c"))
def test_malloc_api(target, scenario):
    if not target.is_darwin and scenario == "blocks_are_as_aligned_as_apples":
        pytest.skip("only macOS aligns larger blocks further")
    target.check(target.build("malloc_api.c"), scenario)


def test_a_scenario_fails_without_the_library(target):
    result = target.run(target.build("malloc_api.c"), "large_blocks_are_forwarded", inject=False)
    assert result.returncode == 1 and "is_pooled" in result.stderr


def test_edge_cases_match_the_system_allocator(target):
    program = target.build("edge_cases.c")
    *expected, plain = target.run(program, inject=False).stdout.splitlines()
    *actual, pooled = target.run(program).stdout.splitlines()
    assert (plain, pooled) == ("pooled: 0", "pooled: 1")
    assert actual == expected
