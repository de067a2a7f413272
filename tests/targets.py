"""The systems that a test program can be built for and run on, with the library injected."""

import fcntl
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
DYLIB = ROOT / "dist" / "macos" / "libtinymemmgr.dylib"
MAC_COMMAND = DYLIB.with_name("tinymemmgr")
IS_MAC = sys.platform == "darwin"
TIMEOUT_SECONDS = 120
# The exit status of `skip_test` in check.h.
SKIP_STATUS = 77
QEMU_SYSROOT = "/usr/aarch64-linux-gnu"
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Target:
    name: str
    is_darwin: bool
    library: Path
    c_compiler: list
    cxx_compiler: list
    # The command that takes NAME=VALUE arguments and then a program; None if none is available.
    runner: list | None = field(default_factory=lambda: ["env"])

    @property
    def injection_variable(self):
        return "DYLD_INSERT_LIBRARIES" if self.is_darwin else "LD_PRELOAD"

    def build(self, source, *flags, output=None):
        """Compiles a file in tests/programs, unless an earlier test has."""
        source = PROGRAMS / source
        executable = ROOT / "target" / "test-programs" / self.name / (output or source.stem)
        executable.parent.mkdir(parents=True, exist_ok=True)
        compiler = self.cxx_compiler if source.suffix == ".cpp" else self.c_compiler
        # Without builtins, the compiler can neither drop a call nor assume its result.
        command = [
            *compiler,
            "-O1",
            "-fno-builtin",
            "-Wall",
            "-Werror",
            "-pthread",
            f"-I{PROGRAMS}",
        ]
        command += [str(source), "-o", str(executable), *map(str, flags)]
        newest_mtime = max(path.stat().st_mtime_ns for path in [source, *PROGRAMS.rglob("*.h")])
        signature = repr((command, newest_mtime))
        with open(f"{executable}.signature", "a+") as stamp:
            fcntl.flock(stamp, fcntl.LOCK_EX)
            stamp.seek(0)
            if stamp.read() != signature or not executable.exists():
                subprocess.run(command, check=True)
                stamp.truncate(0)
                stamp.write(signature)
        return executable

    def require_runner(self):
        if self.runner is None:
            pytest.skip("compiled but not run: TINYMEMMGR_MACHO_RUNNER is not set")

    def run(self, program, *arguments, inject=True, env=None, **options):
        """Runs a program with the variables in `env`, and by default with the library injected."""
        self.require_runner()
        variables = ({self.injection_variable: self.library} if inject else {}) | (env or {})
        command = self.build_command(variables, [program, *arguments])
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS} | options
        result = subprocess.run(command, check=False, **options)
        if result.returncode == SKIP_STATUS:
            pytest.skip(result.stdout.strip())
        return result

    def check(self, program, *arguments, **options):
        """As `run`, for a program that must succeed and leave stderr empty. Returns its output."""
        result = self.run(program, *arguments, **options)
        assert (result.returncode, result.stderr) == (0, ""), (
            f"{shlex.join(map(str, result.args))} ended with {result.returncode}\n"
            + result.stdout
            + result.stderr
        )
        return result.stdout

    def measure(self, source, *arguments, inject=True, **options):
        """Builds and runs a scenario. Returns what it passed to `print_metric`, as attributes."""
        output = self.check(self.build(source), *map(str, arguments), inject=inject, **options)
        metrics = {name: int(value) for name, value in map(str.split, output.splitlines())}
        assert metrics.pop("is_pooled") == inject
        return SimpleNamespace(**metrics)

    def build_command(self, variables, arguments):
        return [*self.runner, *(f"{name}={value}" for name, value in variables.items()), *arguments]


class QemuTarget(Target):
    def build_command(self, variables, arguments):
        # The variables must not reach the emulator's own loader.
        settings = [part for name, value in variables.items() for part in ("-E", f"{name}={value}")]
        return [*self.runner, *settings, *arguments]


def get_loader_flags(glibc_directory, *other_directories):
    """Linker flags that make a program run on the glibc in `glibc_directory`."""
    [loader] = glibc_directory.glob("ld-linux-*.so.*")
    search_path = ":".join(map(str, [glibc_directory, *other_directories]))
    return [f"-Wl,--dynamic-linker={loader}", f"-Wl,--disable-new-dtags,-rpath,{search_path}"]


class NewGlibcTarget(Target):
    """Programs built against the system's glibc, which run on the one in TINYMEMMGR_TEST_GLIBC."""

    def build(self, source, *flags, output=None):
        directory = os.environ.get("TINYMEMMGR_TEST_GLIBC")
        if not directory:
            pytest.skip("TINYMEMMGR_TEST_GLIBC does not name a newer glibc's library directory")
        linker_flags = get_loader_flags(Path(directory).resolve())
        return super().build(source, *linker_flags, *flags, output=output)


class OldGlibcTarget(Target):
    """Programs that run on the oldest glibc that the library supports."""

    PREFIX = ROOT / ".tools" / "glibc-2.17"
    SYSROOT = PREFIX / "x86_64-conda-linux-gnu" / "sysroot"

    def build(self, source, *flags, output=None):
        if not self.SYSROOT.exists():
            pytest.skip("glibc 2.17 is not installed: that needs x86-64 and micromamba")
        linker_flags = [
            f"--sysroot={self.SYSROOT}",
            f"-B{self.SYSROOT}/usr/lib64",
            *get_loader_flags(self.SYSROOT / "lib64", self.PREFIX / "lib"),
        ]
        return super().build(source, *linker_flags, *flags, output=output)


ZIG_CC = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-macos.11.0"]


def get_system_library_flags(name):
    """The flags that make zig link one of macOS's libraries, for which it has no stub."""
    return [str(PROGRAMS / "darwin" / f"system-{name}.tbd"), "-Wl,-undefined,dynamic_lookup"]


def get_zig_cxx_command():
    """`zig c++` would build a private libc++. This takes its headers, limited to what macOS 11 has."""
    library = Path(importlib.util.find_spec("ziglang").origin).parent / "lib"
    settings = [
        "ABI_VERSION=1",
        "ABI_NAMESPACE=__1",
        "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
        "HAS_LOCALIZATION",
        "HAS_MONOTONIC_CLOCK",
        "HAS_THREADS",
        "HAS_VENDOR_AVAILABILITY_ANNOTATIONS",
        "HAS_WIDE_CHARACTERS",
        "PSTL_BACKEND_SERIAL",
    ]
    return [
        *ZIG_CC,
        "-std=c++17",
        *(f"-I{library / part / 'include'}" for part in ("libcxx", "libcxxabi")),
        *(f"-D_LIBCPP_{setting}" for setting in settings),
        *("-include", str(PROGRAMS / "darwin" / "replaceable.h")),
        *get_system_library_flags("cxx"),
    ]


if IS_MAC:
    NATIVE = DARWIN = Target("macos", True, DYLIB, ["cc"], ["c++", "-std=c++17"])
    LINUX = GLIBC = []
    ALL = MEASURED = [DARWIN]
else:
    NATIVE = Target(
        "linux",
        False,
        Path(
            os.environ.get("TINYMEMMGR_TEST_LIBRARY")
            or ROOT / "dist" / f"linux-{platform.machine()}" / "libtinymemmgr.so"
        ),
        ["cc"],
        ["c++", "-std=c++17"],
    )
    AARCH64 = QemuTarget(
        "qemu-aarch64",
        False,
        ROOT / "dist" / "linux-aarch64" / "libtinymemmgr.so",
        ["aarch64-linux-gnu-gcc"],
        ["aarch64-linux-gnu-g++", "-std=c++17"],
        ["qemu-aarch64", "-L", QEMU_SYSROOT],
    )
    DARWIN = Target(
        "mach-o",
        True,
        DYLIB,
        ZIG_CC,
        get_zig_cxx_command(),
        shlex.split(os.environ.get("TINYMEMMGR_MACHO_RUNNER", "")) or None,
    )
    OLD_GLIBC = OldGlibcTarget("glibc-2.17", False, NATIVE.library, ["cc"], [])
    LINUX = [NATIVE, AARCH64]
    NEW_GLIBC = NewGlibcTarget("glibc-new", False, NATIVE.library, ["cc"], NATIVE.cxx_compiler)
    GLIBC = [NATIVE, NEW_GLIBC]
    ALL = [*LINUX, DARWIN]
    # Under qemu, the kernel's counters describe the emulator.
    MEASURED = [*GLIBC, DARWIN]


def list_scenarios(source):
    """The names of the scenarios in a file in tests/programs."""
    return re.findall(r"\bSCENARIO\((\w+)\)", (PROGRAMS / source).read_text())
