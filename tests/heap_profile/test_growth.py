"""The verdict on growth, and the CI gate. Every run takes 10 s or more, so they all run at once."""

import html
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from cli.support import Cli, get_only_line, linux_only
from heap_profile.support import HERE, MIB, OPTIMISED, build_heap, read_profile, sum_metric
from targets import NATIVE, ROOT, TIMEOUT_SECONDS

FRAME_COUNT = 720
ENGINE = ROOT / "dist/engine/host"


def build_growth(*flags, output="growth"):
    return NATIVE.build(HERE / "growth.c", *OPTIMISED, *flags, output=output)


@dataclass
class Run:
    directory: Path
    status: int
    stderr: str
    profile: dict

    def get_grown_bytes(self):
        """The growth over the run, of each part that has any."""
        parts = {part["id"]: part["growth_bytes_per_second"] for part in self.profile["parts"]}
        return {name: rate * self.profile["seconds"] for name, rate in parts.items() if rate}

    def read_page(self):
        page = (self.directory / "page.html").read_text()
        return html.unescape(re.sub(r"\s*(<[^>]*>\s*)+", " ", page))


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    growth, heap = build_growth(), build_heap(NATIVE)
    with_runtime = build_growth("-Dendless=luaJIT_setmode", output="growth-luajit")
    linking = [f"-I{ENGINE}/include", ENGINE / "lib/libtinymemmgr_engine.a", "-ldl"]
    commands = {
        # As many bytes as 256 a frame come to in a minute.
        "slow": ["--fail-on-growth", growth, "blocks", 256, 5],
        "medium": [growth, "blocks", 48 << 10, 1],
        "large": [growth, "blocks", 300 << 10, 1],
        "unwritten": ["--fail-on-growth", growth, "unwritten_blocks"],
        "mappings": ["--fail-on-growth", with_runtime, "mappings"],
        "files": [growth, "files"],
        "threads": [growth, "threads"],
        "fragments": [growth, "fragments"],
        "linked": [NATIVE.build(HERE / "linked_pool.cpp", *linking)],
        "detached": [growth, "detached_blocks", 256, 20],
        "endless": ["--duration=11s", "--fail-on-growth", "--max-peak=1GiB", growth, "endless"],
        "levels": [heap, "levels", 12, 2000, 0],
        "churn": [heap, "script", 64, 3000, 0, 1024],
        "calming": [heap, "script", 7, 20_000, 0, 0],
        "late": ["--fail-on-growth", heap, "script", 7, 0, 9, 5000],
    }
    processes = {}
    for name, arguments in commands.items():
        directory = tmp_path_factory.mktemp(name)
        cli = Cli(ROOT / "target/release/tinymemmgr", directory)
        flags = ["--json", "--record=records", "--report=page.html"]
        command = [cli.path, "profile", *flags, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # Linux schedules by session, so a loaded machine then starves no run of its loading time.
        options = {"cwd": directory, "env": cli.environment, "start_new_session": True}
        process = subprocess.Popen(command, **options, **pipes)
        processes[name] = directory, process
    runs = {}
    for name, (directory, process) in processes.items():
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        runs[name] = Run(directory, process.returncode, stderr, json.loads(stdout or "{}"))
    return runs


@pytest.mark.parametrize(
    ("name", "part", "frame_bytes"),
    [
        ("slow", "live_blocks", 5 * 256),
        ("medium", "live_blocks", 48 << 10),
        ("large", "live_blocks", 300 << 10),
        ("detached", "live_blocks", 20 * 256),
        ("mappings", "anonymous", 64 << 10),
        ("linked", "anonymous", 40 << 10),
        ("files", "files", 32 << 10),
        ("threads", "stacks", 32 << 10),
    ],
)
def test_a_leak_is_attributed_to_its_part_at_its_size(runs, name, part, frame_bytes):
    run, is_in_heap = runs[name], part == "live_blocks"
    assert run.get_grown_bytes() == {part: pytest.approx(FRAME_COUNT * frame_bytes, rel=0.25)}
    assert run.profile["is_process_growing"] is True
    assert bool(run.profile["is_growing"]) == is_in_heap
    grown_in_stacks = sum(stack["growth_bytes"] for stack in run.profile["stacks"])
    assert grown_in_stacks == pytest.approx(run.get_grown_bytes().get("live_blocks", 0), rel=0.01)
    assert sum_metric(run.profile, "leak_blocks", "growth_bytes") >= 0.9 * grown_in_stacks


def test_fragmentation_is_told_from_a_leak(runs):
    grown = runs["fragments"].get_grown_bytes()
    assert grown["fragmentation"] > 5 * grown["live_blocks"] and len(grown) == 2


def test_blocks_that_are_never_written_grow_the_heap_far_more_than_the_process(runs):
    run = runs["unwritten"]
    heap_rate = run.profile["growth_bytes_per_second"]
    assert run.profile["process_growth_bytes_per_second"] < heap_rate / 10
    assert run.status == 1 and "never written" in get_only_line(run.stderr)


@pytest.mark.parametrize(("name", "owner"), [("mappings", "luajit"), ("linked", "linked-pool")])
def test_a_known_runtime_is_named_as_the_likely_owner(runs, name, owner):
    assert [runtime["id"] for runtime in runs[name].profile["likely_owners"]] == [owner]


def test_every_output_has_the_same_verdict_and_no_figure_contradicts_another(runs, cli):
    for name, run in runs.items():
        profile, records = run.profile, run.directory / "records"
        text = cli("profile", "--from", records).stdout
        for output in text, run.read_page():
            assert all(sentence in output for sentence in profile["verdict"]), name
            assert ("Stacks that grow" in output) == (profile["is_growing"] is True), name
        assert read_profile(cli, records)["parts"] == profile["parts"], name
        rates = [part["growth_bytes_per_second"] or 0 for part in profile["parts"]]
        assert sum(rates) == (profile["process_growth_bytes_per_second"] or 0), name
        highest = sum(part["highest_bytes"] for part in profile["parts"])
        end = sum(part["end_bytes"] for part in profile["parts"])
        assert 0 < end <= highest <= profile["process_peak_bytes"], name
        stacks_peak = sum(stack["peak_bytes"] for stack in profile["stacks"])
        assert profile.get("peak_bytes", 0) >= max(profile.get("live_bytes", 0), stacks_peak), name


def test_equal_levels_are_not_growth(runs):
    profile = runs["levels"].profile
    assert (profile["is_growing"], profile["is_process_growing"]) == (False, False)


def test_the_last_sample_precedes_the_shutdown(runs):
    [part] = [part for part in runs["mappings"].profile["parts"] if part["id"] == "anonymous"]
    assert part["end_bytes"] > 30 * MIB


def test_verdicts_do_not_depend_on_which_blocks_were_sampled(runs):
    assert runs["churn"].get_grown_bytes()["live_blocks"] == pytest.approx(12 * MIB, rel=0.25)
    assert runs["calming"].profile["is_growing"] is False
    assert runs["calming"].profile["peak_bytes"] == pytest.approx(7 * MIB, rel=0.2)


def test_a_daemon_is_followed_with_a_notice(runs):
    assert "has detached" in get_only_line(runs["detached"].stderr)


def test_the_gate_ends_and_passes_a_steady_game_and_states_its_limit(runs):
    run = runs["endless"]
    assert (run.status, run.stderr) == (0, "") and 10 <= run.profile["seconds"] < 20
    assert re.search(r"no growth: under [\d.]+ MiB an hour", run.profile["verdict"][0])
    slow_rate = runs["slow"].profile["growth_bytes_per_second"]
    assert 0 < run.profile["detection_limit_bytes_per_second"] < slow_rate


@pytest.mark.parametrize(
    ("name", "reason"),
    [("slow", "Live malloc blocks"), ("mappings", "LuaJIT"), ("late", "too short to tell")],
)
def test_the_gate_fails_with_the_reason(runs, name, reason):
    assert runs[name].status == 1 and reason in get_only_line(runs[name].stderr)


def test_a_short_run_has_no_verdict_and_fails_the_gate(cli):
    flags = ["--json", "--fail-on-growth", "--duration=500ms"]
    result = cli("profile", *flags, build_growth(), "blocks", "4096", "50")
    profile = json.loads(result.stdout)
    assert result.returncode == 1 and "too short to tell" in get_only_line(result.stderr)
    for key in "is_growing", "is_process_growing", "detection_limit_bytes_per_second":
        assert profile[key] is None
    assert profile["stacks"] and not any(stack["growth_bytes"] for stack in profile["stacks"])


def test_the_peak_gate_also_judges_a_stored_run(runs, cli):
    arguments = ["profile", "--from", runs["large"].directory / "records"]
    assert cli(*arguments, "--max-peak=300MiB").returncode == 0
    result = cli(*arguments, "--max-peak=200MiB")
    assert result.returncode == 1 and "above 200.00 MiB" in get_only_line(result.stderr)


def test_a_crash_fails_the_gate(cli):
    result = cli("profile", "--max-peak=1GiB", build_heap(NATIVE), "crashes")
    assert result.returncode == 1 and "a signal ended the program" in result.stderr


@pytest.mark.parametrize("flag", ["--max-peak=lots", "--duration=5", "--symbols=missing"])
def test_a_bad_value_is_refused(cli, flag):
    result = cli("profile", flag, build_growth(), "endless")
    assert result.returncode == 2 and flag.partition("=")[2] in result.stderr


@linux_only
def test_a_full_disk_is_named_and_no_partial_file_stays(cli, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.call([*unshare, "true"], stderr=subprocess.DEVNULL):
        pytest.skip("this system allows no mount namespace for a small disk")
    script = """
        mount -t tmpfs -o size=1m none "$1" || exit
        "$0" profile --record "$1" "$2" frames_of_each_kind 0
        "$0" run --report page.html --record "$1" "$2" frames_of_each_kind 0
        ls -A "$1"
    """
    (tmp_path / "disk").mkdir()
    command = [*unshare, "sh", "-c", script, cli.path, "disk", build_heap(NATIVE)]
    options = {"cwd": tmp_path, "env": cli.environment, "capture_output": True, "text": True}
    result = subprocess.run(command, check=True, **options)
    assert result.stdout == "" and "No space left on device" in get_only_line(result.stderr)
    assert "No space left on device" in (tmp_path / "page.html").read_text()
