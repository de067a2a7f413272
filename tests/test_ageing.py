import pytest
from targets import list_scenarios


@pytest.mark.parametrize("scenario", list_scenarios("ageing.c"))
def test_ageing(target, scenario):
    target.check(target.build("ageing.c"), scenario)
