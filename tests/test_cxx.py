import pytest
from targets import list_scenarios


@pytest.mark.parametrize("scenario", list_scenarios("operators.cpp"))
def test_standard_operators(target, scenario):
    result = target.run(target.build("operators.cpp"), scenario)
    # Apple's allocator reports an impossible size on stderr.
    assert result.returncode == 0, result.stderr


def test_a_program_keeps_its_own_operators(target):
    assert target.check(target.build("own_operators.cpp")) == "5 5 5\n"
