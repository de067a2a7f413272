"""What needs Apple's kernel, frameworks, Rosetta or code signing. Elsewhere it is only compiled."""

import json
import platform
import plistlib
import shutil
import subprocess
import tempfile

import pytest
from cli.program_files import ALLOW_ANY_LIBRARY, ALLOW_VARIABLES, create_bundle
from targets import IS_MAC, MAC_COMMAND


def sign(path, *entitlements):
    """Ad hoc, with the hardened runtime."""
    with tempfile.NamedTemporaryFile(suffix=".plist") as entitlements_file:
        entitlements_file.write(plistlib.dumps(dict.fromkeys(entitlements, True)))
        entitlements_file.flush()
        flags = ["--options", "runtime", "--entitlements", entitlements_file.name]
        subprocess.run(["codesign", "--force", "--sign", "-", *flags, path], check=True)
    subprocess.run(["codesign", "--verify", "--strict", path], check=True)


def require_mac():
    if not IS_MAC:
        pytest.skip("compiled but not run: needs a Mac")


def build_for_rosetta(darwin, source):
    probe_command = ["arch", "-x86_64", "/usr/bin/true"]
    if platform.machine() != "arm64" or subprocess.run(probe_command, check=False).returncode:
        pytest.skip("needs Rosetta")
    return darwin.build(f"darwin/{source}.c", "-arch", "x86_64", output=f"{source}-x86_64")


def test_the_doctor_passes_every_check_that_this_mac_allows(darwin, tmp_path):
    require_mac()
    env = {"XDG_DATA_HOME": tmp_path}
    output = json.loads(darwin.check(MAC_COMMAND, "doctor", "--json", inject=False, env=env))
    skip_reasons = {check["reason"] for check in output["checks"] if check["outcome"] != "passed"}
    assert output["works"] and skip_reasons <= {
        "Rosetta is not installed",
        "they came with macOS 14",
    }


def test_children_cross_between_native_and_rosetta(darwin):
    native = darwin.build("darwin/launcher.c")
    require_mac()
    intel = build_for_rosetta(darwin, "launcher")
    output = darwin.check(native, "posix_spawn", intel, "execve", native, "system", "echo shell")
    assert output.splitlines() == [f"pooled {darwin.library}"] * 3 + ["shell"]


def test_a_hardened_program_with_the_two_entitlements_is_pooled(darwin, tmp_path):
    program = shutil.copy(darwin.build("darwin/launcher.c"), tmp_path)
    require_mac()
    sign(program, ALLOW_VARIABLES, ALLOW_ANY_LIBRARY)
    library = shutil.copy(darwin.library, tmp_path)
    sign(library)
    assert darwin.check(program, env={darwin.injection_variable: library}).startswith("pooled")


def test_a_hardened_app_that_links_the_library_is_pooled(darwin, tmp_path):
    """An ad-hoc signature has no team for library validation to match, so that alone is off."""
    link = [darwin.library, "-Wl,-rpath,@executable_path/../Frameworks"]
    program = darwin.build("linked.c", *link, output="linked-hardened")
    require_mac()
    app = create_bundle(tmp_path / "Game.app", program, "game")
    (app / "Contents/Frameworks").mkdir()
    sign(shutil.copy(darwin.library, app / "Contents/Frameworks"))
    sign(app, ALLOW_ANY_LIBRARY)
    assert darwin.check(app / "Contents/MacOS/game", inject=False) == "256\n"
