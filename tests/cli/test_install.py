"""Installing the command, and its embedded library."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import lief
import pytest
from cli.program_files import write_executable
from cli.support import (
    HERE,
    PRELOAD_VARIABLE,
    check_steam_bundle_launch,
    get_only_line,
    list_pooled_programs,
    native_only,
    write_script,
)
from targets import IS_MAC, ROOT

pytestmark = native_only
distribution_test = pytest.mark.skipif(
    not os.environ.get("TINYMEMMGR_TEST_DISTRIBUTION"),
    reason="it needs another build of the command: set TINYMEMMGR_TEST_DISTRIBUTION=1",
)


def check_output(*arguments, **options):
    result = subprocess.run(arguments, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_cmake_build(cli):
    check_output(ROOT / "scripts/smoke-cmake.sh", cli.path, env=cli.environment)
    assert cli.list_pooled() == ["cmake"]
    assert cli.get_library_path().is_relative_to(cli.home)


@distribution_test
def test_cargo_installs_from_a_git_url_and_needs_no_checkout_afterwards(cli, tmp_path):
    repository = tmp_path / f"tinymemmgr-{uuid.uuid4().hex}"
    for name in check_output("git", "ls-files", "-z", cwd=ROOT).strip("\0").split("\0"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        check_output(*git, *arguments)

    # This reuses what `cargo test` has built, and saves minutes. The library is always optimised.
    fast_flags = ["--debug", "--target-dir", ROOT / "target", '--config=profile.dev.panic="unwind"']
    source = ["--locked", "--git", repository.as_uri(), "tinymemmgr-cli"]
    check_output("cargo", "install", *fast_flags, "--root", tmp_path / "installed", *source)
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    for checkout in [repository, *cargo_home.glob(f"git/*/{repository.name}-*")]:
        shutil.rmtree(checkout)

    cli.path = tmp_path / "installed/bin/tinymemmgr"
    # `.cargo/config.toml`, which this way of installing does not read, aligns every function
    # but the `execl` family, which is assembly.
    exports = lief.parse(cli.get_library_path()).exported_functions
    offsets = {it.name.lstrip("_"): it.address % 64 for it in exports}
    assert {offsets[name] for name in offsets if not name.startswith("execl")} == {0}
    check_cmake_build(cli)


def test_a_new_rust_target_makes_the_embedded_library_stale(tmp_path):
    """Runs the build script as on a Mac that has no target yet, against stubs."""
    check_output("rustc", "--edition=2024", ROOT / "cli/build.rs", "-o", tmp_path / "build")
    write_executable(tmp_path / "rustc", f"#!/bin/sh\necho '{tmp_path}'\n")
    write_executable(tmp_path / "lipo", '#!/bin/sh\n: >"$3"\n')
    env = dict.fromkeys(["HOST", "TARGET"], "aarch64-apple-darwin")
    env |= {"OUT_DIR": tmp_path, "PATH": tmp_path, "RUSTC": tmp_path / "rustc"}
    watched = check_output(tmp_path / "build", env=env).splitlines()
    assert f"cargo::rerun-if-changed={tmp_path}/lib/rustlib" in watched


@pytest.mark.parametrize("inherited", ["", "-Clink-arg=-s"])
def test_the_embedded_library_is_built_with_the_projects_flags(tmp_path, inherited):
    """Runs the build script as `cargo install --git` does, against a stub of cargo."""
    check_output("rustc", "--edition=2024", ROOT / "cli/build.rs", "-o", tmp_path / "build")
    flags_path = tmp_path / "flags"
    cargo = write_script(
        tmp_path / "cargo", f'printf %s "$CARGO_ENCODED_RUSTFLAGS" >"{flags_path}"'
    )
    write_executable(tmp_path / "nested/linux/release/libtinymemmgr.d", "library: source")
    write_executable(tmp_path / "nested/linux/release/libtinymemmgr.so", "")
    env = {"HOST": "linux", "TARGET": "linux", "OUT_DIR": tmp_path, "CARGO": cargo}
    check_output(tmp_path / "build", env=env | {"CARGO_ENCODED_RUSTFLAGS": inherited})
    expected = ["-Cllvm-args=-align-all-functions=6", "-Cforce-unwind-tables=yes"]
    assert flags_path.read_text().split("\x1f") == [*inherited.split(), *expected]


@pytest.mark.parametrize("job", ["test", "lint"])
def test_an_old_python_is_refused_before_anything_is_installed(tmp_path, job):
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    old = "import sys; sys.version_info = (3, 9, 6); exec(sys.argv[1])"
    python = f'[ "$1" = -c ] && exec "{sys.executable}" -c "{old}" "$2"; echo Python 3.9.6'
    write_executable(tmp_path / ".tools/bin/python3", f"#!/bin/sh\n{python}\n")
    result = subprocess.run(
        [scripts / "setup.sh", job], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "3.10 or later" in get_only_line(result.stderr)
    assert [path.name for path in (tmp_path / ".tools").iterdir()] == ["bin"]


def test_an_archive_has_all_its_parts_and_they_work(cli, game, tmp_path):
    archive = ROOT / check_output(ROOT / "scripts/package.sh", "host").splitlines()[-1]
    checksum = f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}"
    assert checksum in (ROOT / "dist/SHA256SUMS").read_text().splitlines()
    check_output("tar", "-xzf", archive, "-C", tmp_path)
    directory = tmp_path / archive.name.removesuffix(".tar.gz")

    cli.path = directory / "tinymemmgr"
    check_cmake_build(cli)

    (tmp_path / "records").mkdir()
    recorded = {**os.environ, "TINYMEMMGR_RECORD": str(tmp_path / "records")}
    check_output(directory / "tinymemmgr-run.sh", game, env=recorded)
    assert list_pooled_programs(tmp_path / "records") == ["game"]

    complete = '. "$0"; COMP_WORDS=(tinymemmgr doc) COMP_CWORD=1; _tinymemmgr tinymemmgr doc ""'
    script = f'PATH=$1:$PATH; {complete}; echo "${{COMPREPLY[@]}}"'
    completions = directory / "completions/tinymemmgr.bash"
    assert check_output("bash", "-c", script, completions, directory) == "doctor\n"
    for shell, name in [("zsh", "_tinymemmgr"), ("fish", "tinymemmgr.fish")]:
        assert f"tinymemmgr completions {shell}" in (directory / "completions" / name).read_text()
        assert "release-delay-ms" in cli("completions", shell).stdout

    assert (directory / "README.md").read_text() == (ROOT / "README.md").read_text()
    notices = (directory / "THIRD-PARTY-LICENSES").read_text()
    assert {"clap", "gimli", "spin"} <= set(re.findall(r"^(\S+) [\d.]+ \(", notices, re.MULTILINE))
    assert notices.count("Permission is hereby granted") > 20


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_the_documented_ci_step_installs_a_verified_archive(cli, tmp_path, is_corrupt):
    version = cli("--version").stdout.split()[1]
    name = f"tinymemmgr-{version}-{'macos' if IS_MAC else f'linux-{platform.machine()}'}"
    write_script(tmp_path / name / "tinymemmgr", "echo installed")
    release = tmp_path / f"project/releases/download/v{version}"
    archive = Path(shutil.make_archive(release / name, "gztar", tmp_path, name))
    checksum = hashlib.sha256(archive.read_bytes() + b"?" * is_corrupt).hexdigest()
    (release / "SHA256SUMS").write_text(f"{checksum}  {archive.name}\n")

    step = re.search(r"run: \|\n((?: {4}.*\n)+)", (ROOT / "docs/ci.md").read_text())[1]
    (tmp_path / "runner").mkdir()
    env = {"URL": f"{(tmp_path / 'project').as_uri()}.git", "RUNNER_TEMP": tmp_path / "runner"}
    env |= {"GITHUB_PATH": tmp_path / "path", "PATH": os.environ["PATH"]}
    arguments = ["bash", "-e", "-c", textwrap.dedent(step)]
    assert subprocess.run(arguments, env=env, check=False).returncode == is_corrupt
    if not is_corrupt:
        directory = Path((tmp_path / "path").read_text().strip())
        assert check_output(directory / "tinymemmgr") == "installed\n"


def list_archives(system):
    """The archives for a system, best last: those of scripts/test.sh, and then any real release."""
    name = f"tinymemmgr-*-{system}.tar.gz"
    return sorted(ROOT.glob(f"dist/debug/{name}")) + sorted(ROOT.glob(f"dist/{name}"))


def unpack_archive(system, directory):
    assert list_archives(system), f"run scripts/package.sh --debug {system} first"
    check_output("tar", "-xzf", list_archives(system)[-1], "-C", directory, "--strip-components=1")
    return directory


# Each command takes a while to build, so scripts/test.sh makes only this processor's archive.
@distribution_test
@pytest.mark.skipif(IS_MAC, reason="the Linux archives are built on Linux")
@pytest.mark.parametrize(
    "system",
    [
        f"linux-{it}"
        for it in ("x86_64", "aarch64")
        if it == platform.machine() or list_archives(f"linux-{it}")
    ],
)
def test_a_linux_archive_needs_only_an_old_glibc(tmp_path, system):
    directory = unpack_archive(system, tmp_path)
    command = (directory / "tinymemmgr").read_bytes()
    assert (directory / "libtinymemmgr.so").read_bytes() in command
    needs = lief.parse(directory / "tinymemmgr").symbols_version_requirement
    versions = [symbol.name for need in needs for symbol in need.get_auxiliary_symbols()]
    assert max(int(re.fullmatch(r"GLIBC_2\.(\d+).*", name)[1]) for name in versions) <= 17


@distribution_test
def test_the_macos_archive_is_universal_and_launches_a_bundle(darwin, tmp_path):
    directory = unpack_archive("macos", tmp_path)
    slices = lief.MachO.parse(directory / "tinymemmgr")
    assert {each.header.cpu_type.name for each in slices} == {"X86_64", "ARM64"}
    assert slices.take(lief.MachO.Header.CPU_TYPE.ARM64).has_code_signature
    command = [directory / "tinymemmgr", "run", "--require"]
    check_steam_bundle_launch(darwin, tmp_path, command, {"XDG_DATA_HOME": tmp_path / "da ta"})


@distribution_test
@pytest.mark.skipif(not IS_MAC or platform.machine() != "arm64", reason="needs Apple silicon")
@pytest.mark.parametrize("launcher", [["tinymemmgr", "run"], ["tinymemmgr-run.sh"]])
@pytest.mark.parametrize("slices", [["x86_64", "arm64"], ["x86_64"]])
def test_a_parent_under_rosetta_does_not_force_translation_of_the_game(
    darwin, tmp_path, launcher, slices
):
    under_rosetta = ["arch", "-x86_64", "/bin/sh", "-c", '"$@"', "sh"]
    if subprocess.run([*under_rosetta, "true"], check=False).returncode:
        pytest.skip("Rosetta is not installed")
    flags = [argument for name in slices for argument in ("-arch", name)]
    game = darwin.build(HERE / "game.c", *flags, output=f"cli/game-{slices[-1]}")
    (tmp_path / "records").mkdir()
    recorded = {**os.environ, "TINYMEMMGR_RECORD": str(tmp_path / "records")}
    arguments = [unpack_archive("macos", tmp_path) / launcher[0], *launcher[1:], game, "processor"]
    assert check_output(*under_rosetta, *arguments, env=recorded).startswith(slices[-1])
    assert list_pooled_programs(tmp_path / "records") == [game.name]


def test_library_path_is_private_and_usable_without_the_command(cli, game, tmp_path):
    library = Path(
        check_output("sh", "-c", 'umask 0; "$0" library-path', cli.path, env=cli.environment)[:-1]
    )
    assert all(path.stat().st_mode & 0o022 == 0 for path in (library, library.parent, cli.home))
    (tmp_path / "records").mkdir()
    check_output(
        game, env={PRELOAD_VARIABLE: str(library), "TINYMEMMGR_RECORD": str(tmp_path / "records")}
    )
    assert list_pooled_programs(tmp_path / "records") == ["game"]


def test_first_starts_may_race(cli, game):
    arguments = [cli.path, "run", "--require", game]
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    processes = [
        subprocess.Popen(arguments, env=cli.environment, **redirections) for _ in range(32)
    ]
    assert {(process.communicate()[1], process.returncode) for process in processes} == {(b"", 0)}
    assert list(cli.get_library_path().parent.iterdir()) == [cli.get_library_path()]


def test_a_damaged_library_is_replaced_by_rename(cli, game):
    library = cli.get_library_path()
    whole = library.read_bytes()
    library.write_bytes(whole[:-1] + b"?")
    with library.open("rb") as in_use:
        assert cli("run", "--require", game).returncode == 0
        assert in_use.read().endswith(b"?")
    assert library.read_bytes() == whole


@pytest.mark.parametrize("fault", ["open", "parent open", "file"])
def test_a_directory_that_is_unsafe_or_unusable_is_skipped(cli, game, fault):
    cli.home.parent.mkdir()
    if fault == "file":
        cli.home.touch()
    else:
        cli.home.mkdir()
        (cli.home if fault == "open" else cli.home.parent).chmod(0o777)
    assert cli.get_library_path().is_relative_to(f"/tmp/tinymemmgr-{os.geteuid()}")
    assert cli("run", "--require", game).returncode == 0
