"""No call waits for another thread."""

import json

import pytest
from targets import list_scenarios


@pytest.mark.parametrize("scenario", list_scenarios("linux/suspended_threads.c"))
def test_suspended_threads(native, scenario):
    native.check(native.build("linux/suspended_threads.c"), scenario)


def test_what_is_forwarded_in_place_of_waiting_is_counted(native, tmp_path):
    path, scenario = tmp_path / "stats.json", "memory_stays_flat_while_the_arena_cannot_grow"
    native.check(
        native.build("linux/suspended_threads.c"), scenario, env={"TINYMEMMGR_STATS": path}
    )
    stats = json.loads(path.read_text())
    assert 1_000_000 < stats["contended_allocations"] <= stats["forwarded_allocations"]
