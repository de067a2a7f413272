import json

import pytest
from targets import KIB


@pytest.fixture
def run(target):
    program = target.build("settings.c")

    def run(scenario, cwd=None, env=None, **settings):
        env = {f"TINYMEMMGR_{name}": value for name, value in settings.items()} | (env or {})
        result = target.run(program, scenario, env=env, cwd=cwd)
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture
def default_max_size(target):
    """On Linux, the largest request whose glibc chunk is below the initial mmap threshold."""
    return 256 * KIB if target.is_darwin else 128 * KIB - 24


def test_by_default_nothing_is_printed(run, default_max_size):
    result = run("print_max_pooled_size")
    assert (result.stdout, result.stderr) == (f"{default_max_size}\n", "")


@pytest.mark.parametrize("size", [0, 100, 2000, 8192, 256 * KIB])
def test_max_size(run, size):
    assert run("print_max_pooled_size", MAX_SIZE=size).stdout == f"{size}\n"


def test_off(run):
    assert run("print_max_pooled_size", OFF=1).stdout == "0\n"


@pytest.mark.parametrize("name,value", [("MAX_SIZE", "33554433"), ("OFF", "a\nb"), ("ZERO", "2")])
def test_a_bad_value_prints_one_line_and_the_default_applies(run, default_max_size, name, value):
    result = run("print_max_pooled_size", **{name: value})
    assert result.stdout == f"{default_max_size}\n"
    [line] = result.stderr.splitlines()
    assert f"TINYMEMMGR_{name}={value[0]}" in line


def test_zero(run, target):
    assert run("count_zeroed_sizes", ZERO=1).stdout == "1024\n"
    assert run("count_zeroed_sizes", ZERO=0).stdout == "0\n"
    assert run("count_zeroed_sizes").stdout == ("1024\n" if target.is_darwin else "0\n")


def test_stats_as_json(run, tmp_path):
    result = run("make_known_calls", cwd=tmp_path, STATS="stats %p.json")
    stats = json.loads((tmp_path / f"stats {result.stdout.strip()}.json").read_text())
    [size_class] = [entry for entry in stats["classes"] if entry["size"] == 7168]
    assert size_class["pooled_allocations"] == 1000
    assert (size_class["live_bytes"], size_class["peak_bytes"]) == (10 * 7168, 1000 * 7168)
    assert 0 < size_class["released_bytes"] <= stats["released_bytes"]
    for total in "pooled_allocations", "live_bytes":
        assert stats[total] == sum(entry[total] for entry in stats["classes"])
    assert 500 <= stats["forwarded_allocations"] < 520
    assert 500 <= stats["foreign_frees"] < 600


def test_stats_as_a_summary(run):
    assert "pooled_allocations" in run("make_known_calls", STATS=1).stderr


def test_stats_that_cannot_be_written_are_reported(run, tmp_path):
    path = tmp_path / "missing" / "stats.json"
    assert f"{path}: No such file" in run("print_max_pooled_size", STATS=path).stderr


def test_children(run, target):
    assert run("print_injection_variable").stdout == f"{target.library}\n"
    assert run("print_injection_variable", CHILDREN=0).stdout == "unset\n"
    other = "/usr/lib/libc++.1.dylib" if target.is_darwin else "libm.so.6"
    both = {target.injection_variable: f"{target.library}:{other}"}
    assert run("print_injection_variable", CHILDREN=0, env=both).stdout == f"{other}\n"


def test_release_delay(run):
    def measure_retained_mib(delay):
        return [
            int(word) for word in run("measure_retained_mib", RELEASE_DELAY_MS=delay).stdout.split()
        ]

    assert max(measure_retained_mib(0)) <= 1
    assert min(measure_retained_mib(600_000)) >= 32
    assert measure_retained_mib(100)[1] <= 1
