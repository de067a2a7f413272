"""Builds the profiled programs, and queries the JSON of `profile`."""

import json
from pathlib import Path

HERE = Path(__file__).parent
MIB = 1 << 20
OPTIMISED = ["-O2", "-fomit-frame-pointer", "-g"]


def build_heap(target, *flags, output="heap"):
    return target.build(HERE / "heap.c", *OPTIMISED, *flags, output=output)


def read_profile(cli, directory, *flags):
    result = cli("profile", "--json", "--from", directory, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def run_profile(cli, *arguments):
    result = cli("profile", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def sum_metric(profile, function, metric):
    """The sum of `metric` over the stacks that contain `function`."""
    return sum(stack[metric] for stack in profile["stacks"] if function in stack["frames"])


def get_largest_stack(profile):
    return max(profile["stacks"], key=lambda stack: stack["peak_bytes"])
