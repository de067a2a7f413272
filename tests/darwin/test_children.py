"""Which children inherit the library. The emulator tests cover each pair of architectures."""

import shutil

import pytest
from darwin.macho import ARM64E, build_universal
from targets import IS_MAC

LAUNCH_METHODS = ["execve", "execvp", "fork", "posix_spawn", "posix_spawnp"]


@pytest.fixture
def launcher(darwin):
    return darwin.build("darwin/launcher.c")


@pytest.fixture
def script(tmp_path, launcher):
    """Has our program as its interpreter, since SIP would hide the variable from a shell."""
    path = tmp_path / "script"
    path.write_text(f"#!{launcher}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("method", LAUNCH_METHODS)
def test_a_launcher_starts_a_game_that_starts_a_shell(darwin, launcher, method):
    output = darwin.check(launcher, method, launcher, method, "/bin/sh", "-c", "echo shell")
    assert output.splitlines() == [f"pooled {darwin.library}"] * 2 + ["shell"]


@pytest.mark.parametrize("method", ["system", "popen"])
def test_the_environment_is_filtered_however_libc_starts_a_shell(darwin, launcher, method):
    # The filter keeps one entry of this library at most, so a duplicate shows whether it ran.
    env = {darwin.injection_variable: f"{darwin.library}:{darwin.library}"}
    output = darwin.check(launcher, method, 'echo "[$DYLD_INSERT_LIBRARIES]"', env=env)
    first, shell = output.splitlines()
    assert first.startswith("pooled") and shell in ("[]", f"[{darwin.library}]")


@pytest.mark.parametrize("method", LAUNCH_METHODS)
def test_a_script_does_not_see_our_entry(darwin, launcher, script, method):
    output = darwin.check(launcher, method, script)
    assert output.splitlines() == [f"pooled {darwin.library}", "plain unset"]


@pytest.mark.parametrize("method", LAUNCH_METHODS)
def test_a_file_with_an_arm64e_slice_does_not_see_our_entry(darwin, launcher, tmp_path, method):
    if IS_MAC:
        child, expected = ["/bin/sh", "-c", 'echo "${DYLD_INSERT_LIBRARIES-unset}"'], "unset"
    else:
        child, expected = [tmp_path / "with-arm64e"], "plain unset"
        child[0].write_bytes(build_universal([launcher.read_bytes(), ARM64E]))
        child[0].chmod(0o755)
    assert darwin.check(launcher, method, *child).splitlines() == [
        f"pooled {darwin.library}",
        expected,
    ]


def test_a_relative_entry_survives_a_change_of_directory(darwin, launcher):
    env = {darwin.injection_variable: f"./{darwin.library.name}"}
    output = darwin.check(launcher, "chdir", launcher, env=env, cwd=darwin.library.parent)
    assert output.splitlines()[1] == f"pooled {darwin.library.resolve()}"


def test_a_library_that_has_been_deleted_is_not_passed_on(darwin, launcher, tmp_path):
    env = {darwin.injection_variable: (copy := shutil.copy(darwin.library, tmp_path))}
    output = darwin.check(launcher, "unlink", launcher, env=env)
    assert output.splitlines() == [f"pooled {copy}", "plain unset"]


@pytest.mark.parametrize("variable_count", [0, 1000])
def test_other_entries_are_kept_when_ours_is_removed(
    darwin, launcher, script, tmp_path, variable_count
):
    (link := tmp_path / "another name.dylib").symlink_to(darwin.library)
    overlay = darwin.build("darwin/interposer.c", "-shared", output="interposer.dylib")
    env = {f"VARIABLE_{index}": index for index in range(variable_count)}
    env[darwin.injection_variable] = f"{link}:{overlay}"
    output = darwin.check(launcher, "posix_spawn", script, env=env)
    assert output.splitlines() == [f"pooled {link}:{overlay}", f"plain {overlay}"]
