"""scripts/tinymemmgr-run.sh, with only the library beside it."""

import os
import shutil
import subprocess

import pytest
from cli.program_files import (
    ARM64E,
    X86_64,
    build_macho,
    build_universal,
    create_bundle,
    write_executable,
)
from cli.support import (
    PRELOAD_VARIABLE,
    check_steam_bundle_launch,
    get_only_line,
    linux_only,
    list_pooled_programs,
    native_only,
)
from targets import ROOT

pytestmark = native_only

WRAPPER = ROOT / "scripts/tinymemmgr-run.sh"


@pytest.fixture(params=["dash", "bash"])
def wrap(request, cli, tmp_path):
    """Runs the wrapper from a directory with an awkward name."""
    shell = shutil.which(request.param, path="/bin:/usr/bin") or pytest.skip("no such shell")
    directory = tmp_path / 'Sam\'s "Game" [1]'
    directory.mkdir()
    shutil.copy(cli.get_library_path(), directory)
    wrapper = shutil.copy(WRAPPER, directory)
    (tmp_path / "records").mkdir()

    def run(*arguments, env=None, by=wrapper, **options):
        environment = {**os.environ, "TINYMEMMGR_RECORD": str(tmp_path / "records"), **(env or {})}
        arguments = [shell, os.path.relpath(by, tmp_path), *arguments]
        return subprocess.run(
            arguments, cwd=tmp_path, env=environment, capture_output=True, check=False, **options
        )

    run.directory = directory
    run.pooled = lambda: list_pooled_programs(tmp_path / "records")
    return run


def test_only_the_program_is_pooled_and_its_arguments_pass_through(wrap, game):
    arguments = [b"two words", b"", b'it\'s "$x" *', b"\xff"]
    result = wrap(game, *arguments)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == b"\n".join([*arguments, b"ready\n"])
    assert wrap.pooled() == ["game"]


def test_a_bundle(wrap, game, tmp_path):
    create_bundle(tmp_path / "Sam's Game.app", game, "Rock & <Rôle>")
    assert wrap("Sam's Game.app/", "x").stdout == b"x\nready\n"
    assert wrap.pooled() == ["Rock & <Rôle>"]


DECOY = "<key>CFBundleExecutable</key><string>decoy</string>"
REAL = "<key>CFBundleExecutable</key>\r\n<!-- the game --><string>Game</string>"


@pytest.mark.parametrize(
    "body",
    [
        f"{REAL}<!-- <dict> {DECOY} -->",
        f"<!--{DECOY}-->{REAL}",
        f"{REAL}<key>Helper</key><dict>{DECOY}</dict>",
        f"<key>A</key><dict/><key>B</key><array><dict>{DECOY}</dict></array>{REAL}",
        f"<key>Helper</key><dict>{DECOY}</dict>",
    ],
    ids=["later comment", "earlier comment", "later nested", "earlier nested", "only nested"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_outermost_key_names_the_executable(wrap, game, tmp_path, body, encoding):
    app = create_bundle(tmp_path / "Game.app", game, "Game")
    shutil.copy(game, app / "Contents/MacOS/decoy")
    (app / "Contents/Info.plist").write_text(f"<plist><dict>{body}</dict></plist>", encoding)
    assert wrap(app).stdout == b"ready\n"
    assert wrap.pooled() == ["Game"]


def test_started_through_links_it_finds_its_library(wrap, game, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/first").symlink_to(wrap.directory / WRAPPER.name)
    (tmp_path / "a/b/second").symlink_to("../first")
    (tmp_path / "bin").symlink_to("a/b")
    result = wrap(game, by=tmp_path / "bin/second")
    assert (result.stdout, result.stderr, wrap.pooled()) == (b"ready\n", b"", ["game"])


def test_children_in_another_directory_are_pooled_and_the_status_passes(wrap, scripted_game, game):
    result = wrap(scripted_game, 'cd / && cat && (launch "$0"); exit 42', game, input=b"typed ")
    assert (result.returncode, result.stdout, result.stderr) == (42, b"typed ready\n", b"")
    assert "game" in wrap.pooled()


def test_variables_may_precede_the_program(wrap, scripted_game, overlay):
    variables = [
        "A=b = c",
        "EMPTY=",
        f"PATH={scripted_game.parent}",
        f"{PRELOAD_VARIABLE}={overlay}",
    ]
    result = wrap(*variables, scripted_game.name, 'echo "$A|${EMPTY-unset}|$0"', "B=1", text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("overlay\n") and result.stdout.endswith("\nb = c||B=1\n")
    assert "scripted_game" in wrap.pooled()
    assert wrap("A=1").returncode == 2


@linux_only
@pytest.mark.parametrize("earlier", ["", ":libm.so.6", "libm.so.6 libm.so.6::{}:"])
def test_other_libraries_stay_and_no_entry_is_empty_or_repeated(wrap, cli, earlier):
    result = wrap(
        "printenv",
        PRELOAD_VARIABLE,
        env={PRELOAD_VARIABLE: earlier.format(cli.get_library_path())},
        text=True,
    )
    ours, *others = result.stdout.strip().split(":")
    assert os.path.samefile(ours, wrap.directory / "libtinymemmgr.so")
    assert others == (["libm.so.6"] if earlier else [])
    assert "printenv" in wrap.pooled()


def test_without_the_library_the_program_still_starts(wrap, game):
    next(wrap.directory.glob("lib*")).unlink()
    result = wrap(game, text=True)
    assert (result.returncode, result.stdout) == (0, "ready\n")
    assert "libtinymemmgr" in get_only_line(result.stderr)


@linux_only
@pytest.mark.parametrize("kept", [0, 100, 20_000])
def test_a_library_that_is_truncated_does_not_stop_the_program(wrap, game, kept):
    os.truncate(wrap.directory / "libtinymemmgr.so", kept)
    result = wrap(game, text=True)
    assert (result.returncode, result.stdout, wrap.pooled()) == (0, "ready\n", [])
    assert "starts without" in get_only_line(result.stderr)


INTEL, ARM = build_macho(X86_64), build_macho()
BOTH = build_universal(INTEL, ARM)


@pytest.fixture
def wrap_as_mac(wrap, tmp_path):
    """Runs the macOS branch against stubs. Prints what was to be inserted, and by what means."""

    def run(library=BOTH, game=BOTH, overlay=BOTH, translated=0, **changes):
        stubs = {
            "uname": "echo Darwin",
            "sysctl": f"case $2 in hw.*) echo 1 ;; *) echo {translated} ;; esac",
            "xattr": "exit 1",
            "codesign": "exit 0",
            "arch": 'echo "$DYLD_INSERT_LIBRARIES$1" "$2" "$3" "$4" "$5"',
            # The program that starts is printenv, but the header that is read is the game's.
            "od": '[ /dev/stdin -ef "$(command -v printenv)" ] && exec <game; exec /usr/bin/od "$@"',
        }
        for name, script in (stubs | changes).items():
            write_executable(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n")
        write_executable(tmp_path / "game", game)
        ours = write_executable(wrap.directory / "libtinymemmgr.dylib", library)
        theirs = write_executable(tmp_path / "Steam Files/overlay.dylib", overlay)
        path = f"{tmp_path}/bin:{os.environ['PATH']}"
        env = {"PATH": path, "STEAM_DYLD_INSERT_LIBRARIES": f"{theirs}:"}
        result = wrap("printenv", "DYLD_INSERT_LIBRARIES", env=env, text=True)
        listed = (
            get_only_line(result.stdout).replace(str(ours), "ours").replace(str(theirs), "theirs")
        )
        return listed, result.stderr

    return run


@linux_only
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, "theirs:ours"),
        ({"translated": 1}, "-arm64 -x86_64 -e DYLD_INSERT_LIBRARIES=theirs:ours printenv"),
        ({"translated": 1, "overlay": INTEL}, "theirs:ours"),
        ({"library": ARM}, "theirs:ours"),
        ({"library": INTEL, "game": INTEL, "codesign": "exit 1"}, "theirs:ours"),
        ({"xattr": "echo '00c3;0;Safari;'"}, "theirs:ours"),
    ],
    ids=["native", "leaves rosetta", "overlay needs rosetta", "one slice", "unsigned", "approved"],
)
def test_the_macos_branch_inserts_the_library(wrap_as_mac, case, expected):
    assert wrap_as_mac(**case) == (expected, "")


@linux_only
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"xattr": "echo '0083;0;Safari;'"}, "quarantine"),
        ({"codesign": "exit 1"}, "signature"),
        ({"library": BOTH[:-1]}, "slice for arm64"),
        ({"library": b""}, "slice for arm64"),
        ({"library": ARM, "game": INTEL}, "slice for x86_64"),
        ({"game": build_universal(INTEL, build_macho(ARM64E))}, "slice for arm64e"),
    ],
    ids=["quarantined", "edited", "cut short", "empty", "wrong slice", "arm64e game"],
)
def test_the_macos_branch_leaves_out_what_dyld_would_refuse(wrap_as_mac, case, reason):
    listed, stderr = wrap_as_mac(**case)
    assert listed == "theirs" and reason in get_only_line(stderr)


def test_a_bundle_from_steam_under_the_shell_of_macos(darwin, tmp_path):
    if darwin.run("/bin/sh", "-c", "true", inject=False).returncode != 0:
        pytest.skip("the Mach-O runner has no shell of its own")
    shutil.copy(darwin.library, tmp_path)
    uname = write_executable(tmp_path / "bin/uname", "#!/bin/sh\necho Darwin\n")
    # The runner's own uname may be Linux's.
    variables = {"PATH": f"{uname.parent}:{os.environ['PATH']}"}
    launcher = ["/bin/sh", shutil.copy(WRAPPER, tmp_path)]
    check_steam_bundle_launch(darwin, tmp_path, launcher, variables)
