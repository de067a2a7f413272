"""Bypassing the C++ runtime's operators."""

import re

import pytest


def count_runtime_calls(native, tmp_path, binding, **env):
    """How many of the program's 20,000 requests reach the runtime's `operator new`."""
    plugin = native.build(
        "linux/many_objects.cpp", "-DPLUGIN", "-shared", "-fPIC", output="own_new.so"
    )
    program = native.build("linux/many_objects.cpp", f"-Wl,-z,{binding}", output=f"new-{binding}")
    profile = tmp_path / "callgrind.out"
    callgrind = ["--tool=callgrind", "--compress-strings=no", f"--callgrind-out-file={profile}"]
    native.check("valgrind", "--quiet", *callgrind, program, plugin, env=env)
    calls = re.findall(r"^cfn=operator new\(.*\ncalls=(\d+)", profile.read_text(), re.MULTILINE)
    return sum(map(int, calls))


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_the_runtimes_operators_are_bypassed(native, tmp_path, binding):
    assert 0 < count_runtime_calls(native, tmp_path, binding) < 200


def test_operators_are_not_bypassed_if_another_library_wraps_malloc(native, tmp_path):
    wrapper = native.build("linux/malloc_wrapper.c", "-shared", "-fPIC", output="malloc_wrapper.so")
    preload = f"{wrapper}:{native.library}"
    assert count_runtime_calls(native, tmp_path, "now", LD_PRELOAD=preload) >= 20_000


@pytest.mark.parametrize("binding", ["lazy", "now"])
def test_a_library_keeps_its_own_versioned_operators(native, tmp_path, binding):
    source, script = "linux/versioned_operators.cpp", tmp_path / "versions.map"
    script.write_text("SDK_1 { global: *; };")
    flags = ["-DLIBRARY", "-shared", "-fPIC", f"-Wl,-z,{binding},--version-script={script}"]
    library = native.build(source, *flags, output=f"versioned-{binding}.so")
    native.check(native.build(source, "-lstdc++", library, output=f"versioned-{binding}"))
