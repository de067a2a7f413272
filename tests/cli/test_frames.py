"""`tinymemmgr compare --frames`."""

import json

import pytest
from cli.support import (
    HERE,
    TARGET,
    get_frame_metrics,
    run_compare,
)
from targets import MAC_COMMAND


def test_an_injected_hitch_is_seen_and_drawn(cli, tmp_path):
    program = TARGET.build(HERE / "frames.c", output="cli/frames")
    flags = [r"--frames=: (\S+) ms", "--hitch=50", "--report=page.html"]
    metrics, output = run_compare(cli, *flags, program)
    # A busy machine can only add to these.
    assert metrics["frame_worst_seconds"]["tinymemmgr"]["min"] > output["hitch_seconds"] == 0.05
    assert metrics["hitches"]["tinymemmgr"]["min"] >= 1
    assert "Frame time in ms" in (tmp_path / "page.html").read_text()


def test_on_macos_an_injected_hitch_is_seen(darwin, tmp_path):
    program = darwin.build(HERE / "frames.c", output="cli/frames")
    arguments = [MAC_COMMAND, "compare", "--json", "--runs=2", r"--frames=: (\S+) ms", program]
    output = darwin.check(*arguments, inject=False, env={"XDG_DATA_HOME": tmp_path})
    # Darling first complains there of the calls that it lacks.
    output = json.loads(output[output.index("{") :])
    worst = next(it for it in output["figures"] if it["id"] == "frame_worst_seconds")
    assert worst["allocators"][1]["min"] > 0.05


@pytest.mark.parametrize(
    ("group", "line"),
    [
        (r"(\S+)", r"printf 't=%s\n' $ms"),
        (r"(?<us>\d+)", r"printf 't=%s000\r\n' $ms >&2"),
        (r"(?<s>\S+)", r"printf '\rt=%se-3 ' $ms"),
    ],
    ids=["milliseconds", "microseconds on stderr", "seconds on one line"],
)
def test_frame_metrics_are_computed_from_the_printed_times(cli, scripted_game, group, line):
    times = "$(yes 16 | head -n 196) 20 23 ${PRELOAD:+25 66}"
    metrics, output = run_compare(
        cli, f"--frames=t={group}", scripted_game, f"for ms in {times}; do {line}; done"
    )
    assert output["hitch_seconds"] == pytest.approx(0.024)
    assert get_frame_metrics(metrics, "system") == pytest.approx([0.016, 0.020, 0.023, 0])
    assert get_frame_metrics(metrics, "tinymemmgr") == pytest.approx([0.016, 0.023, 0.066, 2])


def test_a_partial_line_at_the_time_limit_is_ignored(cli, scripted_game):
    script = r"printf 't=16\nt=16\nt=1'; exec sleep 60"
    metrics, _ = run_compare(
        cli, r"--frames=t=(\d+)", r"--metric=t=(\d+)", "--duration=0.3", scripted_game, script
    )
    assert metrics["metric"]["system"]["values"] == [16, 16]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--frames=never"], "printed nothing"),
        (["--frames=(16,7)"], '"16,7"'),
        (["--frames=(-1)"], "less than 0"),
        (["--frames=(16)"], "matched once"),
        (["--frames=(?<fps>1)"], "s, ms, us or ns"),
        (["--frames"], "MangoHud, which is not installed"),
        (["--frames", r"t=(\d+)"], "type --frames="),
        (["--frames=1", "--pairs"], "cannot be used with"),
        (["--hitch=20"], "--frames"),
    ],
)
def test_frames_that_cannot_be_read_are_explained(cli, game, flags, cause):
    result = cli("compare", *flags, game, "16,7", "-1", env={"PATH": ""})
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
