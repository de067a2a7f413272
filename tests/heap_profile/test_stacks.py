"""The profile by call stack. Every target writes its samples, and the native command reads them."""

import gzip
import shutil
import tarfile

import pytest
from cli.support import get_only_line, linux_only
from heap_profile.support import (
    HERE,
    MIB,
    build_heap,
    get_largest_stack,
    read_profile,
    run_profile,
    sum_metric,
)
from targets import NATIVE


def test_a_leak_behind_a_wrapper_is_named_first_and_at_its_size(target, sample):
    profile = sample(target, build_heap(target), "levels", 11, 1500, 1024)
    first = profile["stacks"][0]
    assert profile["is_growing"] is True
    assert profile["is_process_growing"] is None and "not recorded" in profile["verdict"][-1]
    assert first["frames"][1:4] == ["wrapper", "inlined_helper", "leak_one_kib"]
    for metric in "growth_bytes", "live_bytes":
        assert sum_metric(profile, "leak_one_kib", metric) == pytest.approx(11 * MIB, rel=0.3)
    assert sum_metric(profile, "load_level", "growth_bytes") == 0
    assert profile["modules"][0]["growth_bytes"] == pytest.approx(11 * MIB, rel=0.3)


@pytest.mark.parametrize("env", [{}, {"TINYMEMMGR_COUNT": 1}], ids=["fast", "counted"])
def test_estimates_are_right_whatever_the_size_and_however_regular_the_calls(sample, env):
    profile = sample(NATIVE, build_heap(NATIVE), "regular", env=env)
    sizes = {"tiny": 16, "odd": 100, "zeroed": 1000, "aligned": 512, "medium": 5000, "large": MIB}
    for site in [*sizes, "resized"]:
        assert sum_metric(profile, site, "live_bytes") == pytest.approx(32 * MIB, rel=0.3), site
    for site, size in sizes.items():
        assert sum_metric(profile, site, "allocations") == pytest.approx(
            32 * MIB / size, rel=0.3
        ), site
    assert profile["live_bytes"] == pytest.approx(7 * 32 * MIB, rel=0.1)
    assert profile["live_bytes"] == sum(stack["live_bytes"] for stack in profile["stacks"])


def test_optimised_frames_of_each_kind_are_unwound(target, sample):
    stack = get_largest_stack(sample(target, build_heap(target), "frames_of_each_kind", 3))
    inner = ["allocate_large_block", "call_with_large_frame", "call_with_variable_frame"]
    assert stack["frames"][:8] == [*inner, *["recurse"] * 4, "compare"]
    assert {"frames_of_each_kind", "main"} <= set(stack["frames"])
    lines = (HERE / "heap.c").read_text().splitlines()
    file, _, line = stack["locations"][0].rpartition(":")
    assert file.endswith("heap.c") and "malloc(80 * MIB)" in lines[int(line) - 1]


def test_a_deep_stack_keeps_its_inner_frames(sample):
    frames = get_largest_stack(sample(NATIVE, build_heap(NATIVE), "frames_of_each_kind", 5000))[
        "frames"
    ]
    assert (frames[0], frames[-1], len(frames)) == ("allocate_large_block", "recurse", 64)


def test_a_walk_survives_fibers_and_generated_code(target, sample):
    profile = sample(target, build_heap(target), "fibers_and_generated_code")
    assert sum_metric(profile, "allocate_in_fiber", "allocations") == pytest.approx(
        64 * 20, rel=0.3
    )
    assert sum_metric(profile, "(unknown code)", "allocations") >= sum_metric(
        profile, "allocate_in_fiber", "allocations"
    )


@linux_only
@pytest.mark.parametrize(
    "scenario,max_bytes", [("allocating", 2600), ("opening", 5500), ("forking", 2600)]
)
def test_the_profile_fits_a_small_stack(native, tmp_path, scenario, max_bytes):
    program = native.build(HERE / "small_stacks.c", "-Wl,-z,now")
    plugin = native.build("early_handlers.c", "-shared", "-fPIC", output="libearly_handlers.so")
    env = {"TINYMEMMGR_RECORD": tmp_path, "TINYMEMMGR_PROFILE": 1}
    assert (
        int(native.check(program, scenario, f"./{plugin.name}", env=env, cwd=plugin.parent))
        < max_bytes
    )
    assert len(list(tmp_path.glob("*.record"))) == (2 if scenario == "forking" else 1)


def test_the_child_of_a_fork_has_a_profile_of_its_own(target, sample, cli, tmp_path):
    sample(target, build_heap(target), "forks_among_threads")
    summaries = []
    for file in list((tmp_path / "records").iterdir()):
        (tmp_path / file.name).mkdir()
        shutil.move(file, tmp_path / file.name)
        profile = read_profile(cli, tmp_path / file.name)
        is_parent = sum_metric(profile, "allocate_after_forks", "allocations") > 0
        summaries.append((sum_metric(profile, "allocate_large_block", "live_bytes"), is_parent))
    assert sorted(summaries) == [(0, True), *[(80 * MIB, False)] * 3]


@linux_only
def test_a_process_whose_only_small_block_was_sampled_has_a_profile(sample):
    profile = sample(NATIVE, build_heap(NATIVE), "one_sampled_block")
    assert sum_metric(profile, "one_sampled_block", "live_bytes") == 64 << 10


def test_a_walk_crosses_a_swift_async_frame(target, sample):
    frames = get_largest_stack(sample(target, build_heap(target), "swift_async_frame"))["frames"]
    assert frames[:4] == ["allocate_large_block", "(unknown code)", "swift_async_frame", "main"]


def test_the_profiles_of_earlier_versions_open(cli, tmp_path):
    """The library of commit ac11641 wrote tmmprof1, and that of version 0.1.0 wrote tmmrec01."""
    with tarfile.open(HERE / "stored-profiles.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    profile = read_profile(cli, "tmmprof1")
    totals = {"samples": 15845, "allocations": 1758275, "live_bytes": 11370496, "is_growing": True}
    assert totals.items() <= profile.items()
    assert profile["growth_bytes_per_second"] == pytest.approx(MIB, rel=0.001)
    assert profile["stacks"][0]["frames"][:3] == ["game+0x224d", "game+0x22a9", "game+0x23a2"]

    # Of 3,000 blocks of 48 bytes it kept 1,000. It freed 1,000 of 320 bytes and 500 from strdup.
    [game] = read_profile(cli, "tmmrec01")["modules"]
    assert (game["name"], game["allocations"], game["live_bytes"]) == ("game", 4500, 48_000)
    assert [size["bytes"] for size in game["typical_sizes"]] == [48, 320, 16]
    assert "4,500" in cli("profile", "--from", "tmmrec01").stdout


def test_the_profile_survives_a_kill(target, sample):
    stack = get_largest_stack(sample(target, build_heap(target), "crashes", status=-9))
    assert stack["frames"][:2] == ["allocate_large_block", "allocate_in_handler"]


def test_a_sampled_block_is_zeroed_like_any_other(target, sample):
    profile = sample(target, build_heap(target), "blocks_are_zeroed", env={"TINYMEMMGR_ZERO": 1})
    assert profile["samples"] > 100


def test_threads_that_exchange_blocks_run_correctly(target, sample):
    assert sample(target, target.build("misuse.c"), "run_correct_load")["samples"] > 100


@linux_only
def test_a_sandbox_loses_the_stacks_and_nothing_else(native, sample):
    profile = sample(native, native.build("linux/sandbox.c"), "only_what_glibc_needs")
    assert profile["peak_bytes"] == pytest.approx(128 * MIB, rel=0.2)


def parse_fields(message):
    """The numbers and values of a protocol buffer that has only varints and strings."""
    stream = iter(message)

    def read_varint(first):
        return first if first < 128 else first - 128 + (read_varint(next(stream)) << 7)

    for first in stream:
        key, value = read_varint(first), read_varint(next(stream))
        yield key >> 3, bytes(next(stream) for _ in range(value)) if key & 7 == 2 else value


def test_pprof_has_the_same_stacks(cli, tmp_path):
    arguments = [build_heap(NATIVE), "frames_of_each_kind", "0"]
    profile = run_profile(cli, "--pprof", "heap.pb.gz", *arguments)
    message = list(parse_fields(gzip.decompress((tmp_path / "heap.pb.gz").read_bytes())))
    strings = [value.decode() for number, value in message if number == 6]
    types = [strings[dict(parse_fields(value))[1]] for number, value in message if number == 1]
    functions = [dict(parse_fields(value)) for number, value in message if number == 5]
    names = {function[1]: strings[function[2]] for function in functions}
    samples = [dict(parse_fields(value)) for number, value in message if number == 2]
    assert strings[0] == "" and {"inuse_space", "alloc_objects"} <= set(types)
    assert len(samples) == len(profile["stacks"])
    assert [names[location] for location in samples[0][1]] == profile["stacks"][0]["frames"]


def test_pprof_does_not_replace_a_file_of_another_kind(cli, tmp_path):
    (tmp_path / "save.dat").write_text("progress")
    result = cli("profile", "--pprof", "save.dat", build_heap(NATIVE), "crashes")
    assert result.returncode == 2 and "save.dat" in get_only_line(result.stderr)
    assert (tmp_path / "save.dat").read_text() == "progress"


@linux_only
def test_a_scripts_tools_do_not_fill_the_disk(cli, tmp_path):
    script = 'for i in $(seq 100); do /bin/true; done; sleep 0.6; exec "$0" frames_of_each_kind 0'
    result = cli("profile", "--record", "live_bytes", "sh", "-c", script, build_heap(NATIVE))
    assert "allocate_large_block" in result.stdout
    sizes = [file.stat().st_size for file in (tmp_path / "live_bytes").iterdir()]
    assert len(sizes) > 100 and sum(size > MIB for size in sizes) <= 20


@pytest.mark.parametrize("directory", ["missing", "."])
def test_a_directory_with_no_profile_is_named(cli, directory):
    result = cli("profile", "--from", directory)
    assert result.returncode == 2 and f"cannot read a profile in {directory}" in get_only_line(
        result.stderr
    )
