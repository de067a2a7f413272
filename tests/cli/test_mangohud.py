"""`tinymemmgr compare --frames` with no pattern, against a stub of MangoHud."""

import os
import shutil
import sys

import pytest
from cli.program_files import write_executable
from cli.support import HERE, get_frame_metrics, get_only_line, linux_only, run_compare

pytestmark = linux_only

VERSIONS = ["0.6.8", "0.7.2", "0.8.4"]
# The kind of file that the GOverlay editor writes, with logging settings of its own.
EDITOR_CONFIG = """legacy_layout=false
fps_limit=25
output_folder=/nonexistent
log_duration=30
autostart_log=0
log_interval=100
log_versioning
no_display"""


@pytest.fixture
def cli(cli, tmp_path):
    stub = (HERE / "mangohud_stub.py").read_text()
    write_executable(tmp_path / "bin/mangohud", f"#!{sys.executable} -S\n{stub}")
    (tmp_path / "a,b=#c").mkdir()
    cli.environment |= {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "TMPDIR": f"{tmp_path}/a,b=#c",
        "XDG_CONFIG_HOME": f"{tmp_path}/config",
        "STUB_VERSION": VERSIONS[-1],
    }
    return cli


def measure_median_frame(cli, *command, pattern="idle"):
    metrics, _ = run_compare(cli, "--frames", "--duration=1", *command, pattern, "forever")
    return pytest.approx(metrics["frame_median_seconds"]["system"]["mean"])


@pytest.mark.parametrize(("version", "limit"), [("0.6.8", True), ("0.8.4", True), ("0.8.4", False)])
def test_frames_come_from_the_log(cli, game, version, limit):
    cli.environment |= {"STUB_VERSION": version, "MANGOHUD_CONFIG": "log_interval=100"}
    arguments = ["--duration=1", game, "idle", "forever"] if limit else [game]
    metrics, _ = run_compare(cli, "--frames", *arguments)
    assert get_frame_metrics(metrics, "system") == pytest.approx([0.01, 0.01, 0.01, 0])
    assert get_frame_metrics(metrics, "tinymemmgr") == pytest.approx([0.01, 0.01, 0.06, 1])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("variable", "expected"), [(None, 0.04), ("read_cfg", 0.04), ("fps_limit=50", 0.02)]
)
def test_the_players_settings_apply_except_for_logging(cli, game, version, variable, expected):
    write_executable(cli.directory / "config/MangoHud/MangoHud.conf", EDITOR_CONFIG)
    cli.environment |= {"STUB_VERSION": version} | (
        {"MANGOHUD_CONFIG": variable} if variable else {}
    )
    assert measure_median_frame(cli, game) == expected


@pytest.mark.parametrize(
    "path", ["config/MangoHud/play.x86_64.conf", "game/MangoHud.conf", "named"]
)
def test_the_games_own_file_wins_even_behind_a_script(cli, game, scripted_game, path):
    write_executable(cli.directory / "config/MangoHud/MangoHud.conf", "fps_limit=25\n")
    write_executable(cli.directory / path, b"# caf\xe9\r\nfps_limit = 50\r\n")
    (cli.directory / "game").mkdir(exist_ok=True)
    copy = shutil.copy(game, cli.directory / "game/play.x86_64")
    if path == "named":
        cli.environment["MANGOHUD_CONFIGFILE"] = path
    script = [scripted_game, 'launch "$0" "$@"', copy]
    assert measure_median_frame(cli, *script, pattern="busy") == 0.02


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"STUB_VERSION": "0.6.8"}, "needs a --duration"),
        ({"STUB_SCRIPT_SETTINGS": "log_interval=100"}, "did not log every frame"),
        ({"STUB_NUMBER_FORMAT": ","}, "LC_ALL=C"),
    ],
    ids=["no duration", "sampled", "thousands separators"],
)
def test_a_log_that_would_mislead_is_refused(cli, game, variables, cause):
    result = cli("compare", "--frames", game, env=variables)
    assert result.returncode == 2 and cause in get_only_line(result.stderr)
