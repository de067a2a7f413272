"""Guards the speed of malloc and free by their instructions, which no machine's load can change."""

import re

import lief
import pytest
from disassembly import ARM64, X86_64, Function, load_function
from targets import DYLIB, IS_MAC, ROOT

CALL_COUNT = 80_000
# The mean per call on Linux, with the occasional slow path and the program's call through its PLT.
MAX_INSTRUCTIONS = {
    ("malloc", "0"): 34,
    ("malloc", "1"): 56,
    ("free", "0"): 36,
}


@pytest.mark.skipif(IS_MAC, reason="callgrind does not run on current macOS")
@pytest.mark.parametrize(("function", "zero"), MAX_INSTRUCTIONS)
def test_instructions_per_call(native, tmp_path, function, zero):
    profile = tmp_path / "callgrind.out"
    native.check(
        "valgrind",
        "--quiet",
        "--tool=callgrind",
        "--toggle-collect=run_measured_calls",
        "--compress-strings=no",
        f"--callgrind-out-file={profile}",
        native.build("fast_paths.c", "-Wl,-z,now"),
        str(CALL_COUNT),
        env={"TINYMEMMGR_ZERO": zero},
    )
    # Each record is the callee, the number of calls, and their cost with all that they call.
    records = re.findall(
        rf"^cfn={function}\ncalls=(\d+) .*\n\S+ (\d+)$", profile.read_text(), re.MULTILINE
    )
    calls, instructions = (sum(map(int, column)) for column in zip(*records, strict=True))
    assert calls >= CALL_COUNT and instructions > 0
    assert instructions / CALL_COUNT <= MAX_INSTRUCTIONS[function, zero]


def load_linux_function(architecture, name):
    if IS_MAC:
        pytest.skip("the Linux libraries are built on Linux")
    directory = "linux-x86_64" if architecture is X86_64 else "linux-aarch64"
    library = lief.ELF.parse(ROOT / "dist" / directory / "libtinymemmgr.so")
    return load_function(library, architecture, library.get_dynamic_symbol(name))


def load_macos_function(architecture, name):
    library = lief.MachO.parse(DYLIB).take(architecture.cpu_type)
    return load_function(
        library, architecture, library.get_symbol(f"_tinymemmgr_interposed_{name}")
    )


architectures = pytest.mark.parametrize("architecture", [X86_64, ARM64], ids=["x86_64", "arm64"])
systems = pytest.mark.parametrize(
    "load", [load_linux_function, load_macos_function], ids=["linux", "macos"]
)


@architectures
@systems
@pytest.mark.parametrize("name", ["malloc", "free"])
def test_a_fast_path_has_no_call_frame_or_atomic(load, architecture, name):
    assert load(architecture, name).find_violations() == {}


@architectures
@pytest.mark.parametrize("name", ["malloc", "free"])
def test_a_fast_path_starts_a_cache_line(architecture, name):
    for load in (load_macos_function, load_linux_function):
        assert load(architecture, name).start % 64 == 0


@pytest.mark.parametrize(
    ("architecture", "code", "kind"),
    [
        (X86_64, "ffd0 c3", "call"),  # call rax
        (X86_64, "53 5b c3", "stack"),  # push rbx; pop rbx
        (X86_64, "7401 c3 f0ff07 c3", "atomic"),  # je +1; ret; lock inc [rdi]
        (ARM64, "00003fd6 c0035fd6", "call"),  # blr x0
        (ARM64, "ff4300d1 c0035fd6", "stack"),  # sub sp, sp, 16
        (ARM64, "8b012af8 c0035fd6", "atomic"),  # ldadd x10, x11, [x12]
    ],
)
def test_each_kind_of_violation_is_detected(architecture, code, kind):
    assert list(Function(architecture, 0x1000, bytes.fromhex(code)).find_violations()) == [kind]
