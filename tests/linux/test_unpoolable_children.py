"""Programs that the pool cannot serve, and that inherit the library all the same."""

import shutil
import subprocess

import pytest

PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **arguments) {
    char *volatile block = malloc(24);
    if (count > 1) block[24] = 1;
    free(block);
    puts("ran");
}
"""


def compile_program(tmp_path, *compiler):
    program = tmp_path / "program"
    subprocess.run([*compiler, "-xc", "-", "-o", program], input=PROGRAM, text=True, check=True)
    return program


def test_a_musl_program_runs(native, tmp_path):
    if not shutil.which("musl-gcc"):
        pytest.skip("musl-gcc is not installed")
    env = {"TINYMEMMGR_RECORD": tmp_path}
    assert native.check(compile_program(tmp_path, "musl-gcc"), env=env) == "ran\n"
    assert len(list(tmp_path.glob("*.record"))) == 1


@pytest.mark.parametrize("flags", [[], ["-static-libasan"]], ids=["shared", "static"])
def test_the_address_sanitizer_runs_and_still_sees_overruns(native, tmp_path, flags):
    program = compile_program(tmp_path, "cc", "-fsanitize=address", *flags)
    assert native.check(program) == "ran\n"
    assert "heap-buffer-overflow" in native.run(program, "overrun").stderr


@pytest.mark.parametrize(
    "flag", ["-fsanitize=leak", "-fsanitize=thread", "-Wl,--no-as-needed,-ltsan"]
)
def test_another_sanitizer_runs(native, tmp_path, flag):
    """Without the compiler's help a sanitizer starts later, after the C library."""
    program = compile_program(tmp_path, "cc", flag)
    if native.run(program, inject=False).returncode != 0:
        pytest.skip("this sanitizer does not run on this kernel")
    assert native.check(program) == "ran\n"
