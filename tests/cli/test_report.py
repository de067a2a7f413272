"""The page that `--report` writes."""

import html
import os
import re
import shutil
import signal

import pytest
from cli.support import get_only_line, linux_only, wait_until


def read_text(page):
    return html.unescape(re.sub(r"\s*(<[^>]*>\s*)+", " ", page.read_text()))


def count_pooled_calls(page):
    match = page.exists() and re.search(r"Pooled allocations ([\d,]+)", read_text(page))
    return int(match[1].replace(",", "")) if match else 0


# `game small` makes this many allocations of 256 bytes.
SMALL_BLOCKS = 80 * 4096


def test_a_short_run_gets_a_chart_and_no_verdict(cli, game, tmp_path):
    result = cli("run", "--report", "page.html", game, "mapped")
    assert (result.returncode, result.stdout, result.stderr) == (0, "mapped\nready\n", "")
    text = read_text(tmp_path / "page.html")
    assert "too short to tell" in text and "grows by" not in text
    assert re.search(r"Anonymous mappings \d+\.\d+ MiB", text)


def test_the_metrics_survive_a_crash(cli, game, tmp_path):
    assert cli("run", "--report=page.html", game, "small", "crash").returncode == -signal.SIGKILL
    page = tmp_path / "page.html"
    assert count_pooled_calls(page) == pytest.approx(SMALL_BLOCKS, rel=0.1)
    assert "SIGKILL" in read_text(page)
    assert re.search(r" 256 3\d\d,\d\d\d ", read_text(page))


def test_it_lists_the_sizes_of_large_blocks(cli, game, tmp_path):
    cli("run", "--report=page.html", game, "large")
    assert (
        "≤ 1.00 MiB 80 80.00 MiB" in read_text(tmp_path / "page.html").partition("Large blocks")[2]
    )


def test_the_metrics_survive_a_kill_of_the_command_too(cli, game, tmp_path):
    page = tmp_path / "page.html"
    arguments = ["run", "--report", page, game, "small", "forever"]
    with cli.start(*arguments, start_new_session=True) as process:
        wait_until(lambda: count_pooled_calls(page) >= 0.9 * SMALL_BLOCKS)
        os.killpg(process.pid, signal.SIGKILL)
    assert count_pooled_calls(page) >= 0.9 * SMALL_BLOCKS
    assert "still running" in read_text(page)


@linux_only
def test_it_follows_a_game_that_a_script_leaves_in_the_background(cli, game, tmp_path):
    cli("run", "--report=page.html", "sh", "-c", '"$0" small &', game)
    assert count_pooled_calls(tmp_path / "page.html") >= 0.9 * SMALL_BLOCKS


@pytest.mark.parametrize("command", [["run"], ["compare", "--runs=2"]])
def test_names_stay_text_and_the_page_needs_nothing_else(cli, game, tmp_path, command):
    program = shutil.copy(game, tmp_path / "<img src=x>")
    argument = "</title><script>alert(1)</script>"
    assert cli(*command, "--report=page.html", program, "small", argument).returncode == 0
    page = tmp_path / "page.html"
    assert argument in read_text(page)
    assert not re.search(r"<(script|img|link)|href=|url\(", page.read_text())
    assert count_pooled_calls(page) > 0


@linux_only
def test_it_says_when_the_pool_served_nothing(cli, variant, tmp_path):
    assert cli("run", "--report=page.html", variant("own-malloc"), "small").returncode == 0
    assert "The game was not pooled" in read_text(tmp_path / "page.html")


@pytest.mark.parametrize("path", ["no/directory/page.html", ".", "save.dat"])
def test_a_bad_path_is_refused_before_the_program_starts(cli, game, tmp_path, path):
    (tmp_path / "save.dat").write_text("progress")
    result = cli("run", "--report", path, game)
    assert (result.returncode, result.stdout) == (125, "")
    assert str(tmp_path / path) in get_only_line(result.stderr)
    assert (tmp_path / "save.dat").read_text() == "progress"
