"""`tinymemmgr doctor`, on programs for this system and for others."""

import json
import os
import random
import shlex
import shutil
import subprocess

import pytest
from cli.program_files import (
    ALLOW_ANY_LIBRARY,
    ALLOW_VARIABLES,
    HARDENED,
    build_macho,
    build_signature,
    write_executable,
)
from cli.support import (
    HERE,
    REAL_MAC_PROGRAMS,
    get_only_line,
    linux_only,
    native_only,
    set_quarantine,
)
from targets import IS_MAC, NATIVE

from cli import program_files as files

BOTH = {ALLOW_VARIABLES: True, ALLOW_ANY_LIBRARY: True}
HARDENED_UNIVERSAL = files.build_universal(
    build_macho(files.X86_64, signed=build_signature(HARDENED)),
    build_macho(signed=build_signature(HARDENED)),
)


def diagnose(cli, program, *flags):
    result = cli("doctor", "--json", *flags, program)
    output = json.loads(result.stdout)
    assert result.returncode == (0 if output["loads"] else 1)
    assert output["loads"] == (not output["obstacles"])
    return output


def list_ids(findings):
    return [finding["id"] for finding in findings]


@native_only
def test_the_printed_steam_launch_option_works(cli, game, tmp_path):
    odd = tmp_path / 'Sam\'s "$tools"'
    odd.mkdir()
    cli.path = shutil.copy(cli.path, odd)
    option = diagnose(cli, game)["steam_launch_option"]
    assert option in cli("doctor", game).stdout
    line = option.replace("%command%", shlex.quote(str(game)))
    assert subprocess.check_output(line, shell=True, env=cli.environment) == b"ready\n"
    assert cli.list_pooled() == ["game"]


MAC_PROGRAMS = {
    "unsigned": (build_macho(), []),
    "intel": (build_macho(files.X86_64), []),
    "ad hoc": (build_macho(signed=build_signature(2)), []),
    "entitled": (build_macho(signed=build_signature(HARDENED, BOTH)), []),
    "hardened": (HARDENED_UNIVERSAL, ["hardened-runtime"]),
    "denied": (
        build_macho(signed=build_signature(HARDENED, BOTH | {ALLOW_VARIABLES: False})),
        ["hardened-runtime"],
    ),
    "validating": (
        build_macho(signed=build_signature(files.LIBRARY_VALIDATION)),
        ["restricted-signature"],
    ),
    "restricted": (
        build_macho(signed=build_signature(files.RESTRICT, BOTH)),
        ["restricted-signature"],
    ),
    "segment": (build_macho(segment="__RESTRICT"), ["restrict-segment"]),
    "arm64e": (
        files.build_universal(build_macho(files.X86_64), build_macho(files.ARM64E)),
        ["arm64e"],
    ),
    "32-bit": (build_macho(files.I386), ["32-bit"]),
    "also 32-bit": (files.build_universal(build_macho(files.I386), build_macho(files.X86_64)), []),
    "asan": (
        build_macho(library="@rpath/libclang_rt.asan_osx_dynamic.dylib"),
        ["sanitizer", "missing-library"],
    ),
    "lost library": (build_macho(library="@executable_path/libgone.dylib"), ["missing-library"]),
    "own library": (build_macho(library="@executable_path/game"), []),
}


@linux_only  # A Mac would also judge them by its own processor.
@pytest.mark.parametrize("kind", MAC_PROGRAMS)
def test_mac_programs_are_judged_on_any_host(cli, tmp_path, kind):
    contents, expected = MAC_PROGRAMS[kind]
    program = write_executable(tmp_path / "game", contents)
    output = diagnose(cli, program)
    assert (output["system"], list_ids(output["obstacles"])) == ("macos", expected)
    assert program.read_bytes() == contents


def test_a_hardened_bundle_is_told_what_it_lacks_and_what_to_type(cli, tmp_path):
    half = build_signature(HARDENED, {ALLOW_VARIABLES: True})
    program = write_executable(tmp_path / "game", build_macho(files.X86_64, signed=half))
    app = files.create_bundle(tmp_path / "Sam's Game.app", program)
    [obstacle] = diagnose(cli, app)["obstacles"]
    assert obstacle["reason"].endswith(f"without {ALLOW_ANY_LIBRARY}")
    typed = shlex.split(obstacle["fix"].split("Type: ")[1])
    assert (typed[0], typed[-1]) == ("codesign", str(app))


@pytest.mark.parametrize(
    ("name", "expected"), [("cmake/data/bin/cmake", ["hardened-runtime"]), ("bin/ninja", [])]
)
def test_real_signed_programs(cli, name, expected):
    if not (REAL_MAC_PROGRAMS / name).exists():
        pytest.skip("scripts/setup.sh has not fetched the macOS builds")
    output = diagnose(cli, REAL_MAC_PROGRAMS / name)
    assert output["architectures"] == ["x86_64", "arm64"]
    assert [
        found for found in list_ids(output["obstacles"]) if found != "missing-slice"
    ] == expected


@pytest.mark.skipif(not IS_MAC, reason="needs a Mac's codesign")
def test_the_fix_for_the_hardened_runtime_works(cli, game, tmp_path):
    copy = shutil.copy(game, tmp_path)
    subprocess.run(["codesign", "--force", "--options=runtime", "--sign=-", copy], check=True)
    [obstacle] = diagnose(cli, copy)["obstacles"]
    assert "hardened runtime" in get_only_line(cli("run", copy).stderr)
    subprocess.run(obstacle["fix"].split("Type: ")[1], shell=True, check=True)
    assert cli("run", "--require", copy).returncode == 0


def test_a_bundles_script_is_told_how_to_wrap_its_final_command(cli, tmp_path):
    script = write_executable(tmp_path / "start", "#!/usr/bin/env bash\nexec ./game\n")
    [obstacle] = diagnose(cli, files.create_bundle(tmp_path / "Game.app", script))["obstacles"]
    assert obstacle["id"] == "protected-interpreter"
    assert obstacle["fix"].endswith(' run -- GAME "$@"')


@pytest.mark.parametrize(("flags", "expected"), [("0083", ["quarantine"]), ("00c3", [])])
def test_quarantine_counts_until_the_user_approves(cli, tmp_path, flags, expected):
    app = files.create_bundle(
        tmp_path / "Game.app", write_executable(tmp_path / "game", build_macho(files.X86_64))
    )
    set_quarantine(app, flags)
    obstacles = diagnose(cli, app)["obstacles"]
    assert list_ids(obstacles) == expected
    assert all(f"xattr -dr com.apple.quarantine {app}" in found["fix"] for found in obstacles)


def test_a_quarantined_library_is_named(cli, game, tmp_path):
    library = shutil.copy(cli.get_library_path(), tmp_path)
    set_quarantine(library, "0083")
    [obstacle] = diagnose(cli, game, "--library", library)["obstacles"]
    assert obstacle["fix"].endswith(f"com.apple.quarantine {library}")


@linux_only
@pytest.mark.parametrize(
    ("kind", "expected"),
    [("static", "static"), ("sanitized", "sanitizer"), ("own-asan", "sanitizer")],
)
def test_linux_programs_that_cannot_be_pooled(cli, variant, tmp_path, kind, expected):
    assert list_ids(diagnose(cli, variant(kind))["obstacles"]) == [expected]
    script = write_executable(tmp_path / "script", f"#! {variant(kind)} -x\n")
    assert list_ids(diagnose(cli, script)["obstacles"]) == [expected]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [(files.build_32_bit_elf(), "32-bit"), (files.build_pe(), "windows")],
    ids=["32-bit", "windows"],
)
def test_foreign_programs(cli, tmp_path, contents, expected):
    write_executable(tmp_path / "game", contents)
    assert list_ids(diagnose(cli, "game")["obstacles"]) == [expected]


@linux_only
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("/usr/bin/env bash\r", "windows-line-endings"),
        ("/bin/sh -e\r", "windows-line-endings"),
        ("/usr/bin/env no-such-shell", "missing-interpreter"),
        ("/usr/bin/env sh -e", "missing-interpreter"),
        ("/etc/passwd", "missing-interpreter"),
        ("/usr", "missing-interpreter"),
        ("./start", "interpreter-loop"),
    ],
)
def test_a_script_that_cannot_start_is_reported(cli, tmp_path, line, expected):
    start = write_executable(tmp_path / "start", f"#!{line}\nexit 0\n")
    assert subprocess.run(["env", start], cwd=tmp_path, check=False).returncode != 0
    output = diagnose(cli, start)
    assert (output["starts"], list_ids(output["obstacles"])) == (False, [expected])
    assert "Starts:  no" in cli("doctor", start).stdout


@linux_only
def test_a_program_whose_loader_is_missing_cannot_start(cli, variant):
    output = diagnose(cli, variant("musl"))
    if os.path.exists("/lib/ld-musl-x86_64.so.1"):
        assert list_ids(output["obstacles"]) == ["musl"]
    else:
        assert (output["starts"], list_ids(output["obstacles"])) == (
            False,
            ["missing-loader", "musl"],
        )
        assert "its loader /lib/ld-musl" in get_only_line(cli("run", variant("musl")).stderr)


@linux_only
@pytest.mark.parametrize(
    ("library", "bypass"), [("libmozjs-1.so.99", "spidermonkey"), ("libluajit-5.1.so.99", "luajit")]
)
def test_a_library_counts_even_if_another_links_it_and_so_does_its_absence(cli, library, bypass):
    shared = ["-shared", "-fPIC", "-Wl,--no-as-needed"]
    runtime = NATIVE.build(
        HERE / "overlay.c", *shared, f"-Wl,-soname,{library}", output=f"cli/{bypass}/{library}"
    )
    engine = NATIVE.build(HERE / "overlay.c", *shared, runtime, output=f"cli/{bypass}/engine.so")
    linking = ["-Wl,--no-as-needed", engine, f"-Wl,-rpath-link,{runtime.parent}"]
    game = NATIVE.build(HERE / "game.c", *linking, output=f"cli/{bypass}/bin/game")

    output = diagnose(cli, game)
    assert (output["starts"], list_ids(output["obstacles"])) == (False, ["missing-library"])
    assert library in output["obstacles"][0]["reason"]
    cli.environment["LD_LIBRARY_PATH"] = str(runtime.parent)
    output = diagnose(cli, game)
    assert (output["loads"], list_ids(output["bypasses"])) == (True, [bypass])


@pytest.mark.parametrize(
    "location", ["StarMiner.x86_64", "bin/x64/engine", "Miner/Binaries/Linux/Go"]
)
def test_the_game_is_found_in_its_directory(cli, game, tmp_path, location):
    directory = tmp_path / "Star Miner"
    real = write_executable(directory / location, game.read_bytes())
    write_executable(directory / "CrashHandler", game.read_bytes() + bytes(99))
    write_executable(directory / "lib/libbig.so", cli.get_library_path().read_bytes())
    write_executable(directory / "Star Miner.sh", "#!/bin/sh\n")
    write_executable(directory / "StarMiner.x86", files.build_32_bit_elf())
    write_executable(directory / "StarMiner.exe", files.build_pe())
    assert diagnose(cli, "Star Miner")["executable"] == str(real)
    assert location in get_only_line(cli("run", directory).stderr)


def test_a_bundle_is_found_in_its_directory(cli, game, tmp_path):
    app = files.create_bundle(tmp_path / "Star Miner/Miner.app", game)
    assert diagnose(cli, "Star Miner/")["program"] == str(app)


def test_setuid(cli, game, tmp_path):
    copy = write_executable(tmp_path / "game", game.read_bytes())
    copy.chmod(0o4755)
    assert list_ids(diagnose(cli, copy)["obstacles"]) == ["setuid"]


@pytest.mark.parametrize(
    ("neighbour", "expected"),
    [
        ("Frameworks/UnityPlayer.dylib", ["unity"]),
        ("MacOS/libmonobdwgc-2.0.dylib", ["mono"]),
        ("Resources/jre", ["jvm"]),
        ("Frameworks/libmozjs-78.dylib", ["spidermonkey"]),
        ("Frameworks/libluajit-5.1.2.dylib", ["luajit"]),
        ("Resources/level1.pak", []),
    ],
)
def test_a_runtime_next_to_the_executable_is_reported_as_a_bypass(
    cli, game, tmp_path, neighbour, expected
):
    app = files.create_bundle(tmp_path / "Game.app", game)
    write_executable(app / "Contents" / neighbour, "")
    output = diagnose(cli, app)
    assert (output["loads"], list_ids(output["bypasses"])) == (True, expected)
    assert ("only in part" in cli("doctor", app).stdout) == bool(expected)


@linux_only
@pytest.mark.parametrize("kind", ["own-malloc", "built-in-allocator"])
def test_an_allocator_of_the_programs_own(cli, variant, kind):
    assert list_ids(diagnose(cli, variant(kind))["bypasses"]) == [kind]


@pytest.mark.parametrize("kept", [0, 1, 4, 20, 100, 5000])
def test_a_truncated_file_gets_a_clear_error(cli, game, tmp_path, kept):
    for whole in (game.read_bytes(), HARDENED_UNIVERSAL):
        result = cli("doctor", write_executable(tmp_path / "cut", whole[:kept]))
        assert (result.returncode, result.stdout) == (2, "")
        assert ("empty" if kept == 0 else "corrupt or truncated") in get_only_line(result.stderr)


def test_damaged_headers_never_cause_a_panic(cli, game, tmp_path):
    generator = random.Random(1)
    statuses = set()
    for whole in [game.read_bytes(), build_macho(signed=build_signature(HARDENED, BOTH))] * 60:
        damaged = bytearray(whole)
        for _ in range(4):
            index = generator.choice([generator.randrange(300), -generator.randrange(1, 900)])
            damaged[index] = generator.choice([0, 0x7F, 0xFF])
        statuses.add(
            cli("doctor", write_executable(tmp_path / "damaged", bytes(damaged))).returncode
        )
    assert {0, 2} <= statuses <= {0, 1, 2}


def test_a_file_that_is_not_a_program_is_refused(cli, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    write_executable(tmp_path / "saves/notes.txt", "text")
    causes = {
        "./pipe": "not a regular file",
        "saves": "contains no program",
        cli.get_library_path(): "is a library",
    }
    for path, cause in causes.items():
        result = cli("doctor", path)
        assert result.returncode == 2
        assert cause in get_only_line(result.stderr)


def test_a_managed_assembly_is_not_called_a_windows_program(cli, tmp_path):
    assembly = write_executable(tmp_path / "Game.exe", files.build_pe(clr_address=0x2008))
    [obstacle] = diagnose(cli, assembly)["obstacles"]
    assert obstacle["id"] == "dotnet" and obstacle["fix"].endswith(f"run mono {assembly}")
    assert "Windows" not in cli("doctor", assembly).stdout
