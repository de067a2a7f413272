"""The direct interface, as engine/install.sh leaves it in dist/engine."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import lief
import pytest
from disassembly import ARM64, X86_64, load_function
from targets import DARWIN, IS_MAC, LINUX, NATIVE, PROGRAMS, ROOT, list_scenarios

HERE = Path(__file__).parent
EXAMPLES = ROOT / "engine" / "examples"
ARCHIVE = "libtinymemmgr_engine.a"


def get_prefix(target):
    directory = "macos" if target.is_darwin else "host" if target is NATIVE else "linux-aarch64"
    return ROOT / "dist" / "engine" / directory


def build_program(target, source, *flags, output=None):
    prefix = get_prefix(target)
    archive = prefix / "lib" / ARCHIVE
    flags = [f"-I{prefix / 'include'}", "-Wextra", archive, "-ldl", *flags]
    # A new installation changes the command, and so rebuilds the program.
    flags.append(f"-DINSTALLED={archive.stat().st_mtime_ns}")
    if target is NATIVE and not IS_MAC:
        flags.append("-DNATIVE_LINUX")
    return target.build(HERE / source, *flags, output=f"engine-{output or Path(source).stem}")


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("scenario", list_scenarios(HERE / "interface.c"))
def test_c(target, scenario):
    target.check(build_program(target, "interface.c"), scenario, inject=False)


def test_c_beside_the_injected_library(target):
    program = build_program(target, "interface.c")
    assert target.check(program, "malloc_is_not_replaced") == "malloc is pooled: 1\n"
    for scenario in ("resize_keeps_contents_and_alignment", "a_fork_child_can_allocate"):
        target.check(program, scenario)


@pytest.mark.parametrize("scenario", list_scenarios(HERE / "headers.cpp"))
def test_cxx(target, scenario):
    if target.is_darwin and not IS_MAC and "global_operators" in scenario:
        pytest.skip("zig's linker does not make a program's operators replace libc++'s")
    program = build_program(target, "headers.cpp", "-DREPLACE_OPERATORS", "-fvisibility=hidden")
    target.check(program, scenario, inject=False)


@pytest.fixture(
    params=[*LINUX, "x86_64", "arm64"],
    ids=lambda parameter: getattr(parameter, "name", f"macos-{parameter}"),
)
def load_linked_function(request):
    """Finds a function by the end of its name, in a program for each system and processor."""
    if request.param in LINUX:
        program = lief.parse(build_program(request.param, "interface.c"))
        is_x86 = program.header.machine_type == lief.ELF.ARCH.X86_64
    else:
        is_x86 = request.param == "x86_64"
        triple = f"{'x86_64' if is_x86 else 'aarch64'}-macos.11.0"
        flags = ["-arch", request.param] if IS_MAC else ["-target", triple]
        program = lief.parse(build_program(DARWIN, "interface.c", *flags, output=request.param))

    def find_function(name):
        pattern = rf"{name}(17h[0-9a-f]+E)?$"
        symbol = next(
            symbol for symbol in program.symbols if re.search(pattern, symbol.name) and symbol.value
        )
        return load_function(program, X86_64 if is_x86 else ARM64, symbol)

    return find_function


@pytest.mark.parametrize("name", ["tinymemmgr_alloc", "tinymemmgr_alloc_or", "tinymemmgr_free"])
def test_a_fast_path_has_no_call_frame_or_atomic(load_linked_function, name):
    assert load_linked_function(name).find_violations() == {}


def test_on_failure_may_throw_even_without_tail_calls(native, tmp_path):
    env = os.environ | {"RUSTFLAGS": "-Copt-level=0 -Cforce-unwind-tables=no"}
    directory = tmp_path / "target"
    cargo = [
        "cargo",
        "build",
        "--release",
        "--package=tinymemmgr-engine",
        "--target-dir",
        directory,
    ]
    run_command(*cargo, cwd=ROOT, env=env)
    includes = [f"-I{PROGRAMS}", f"-I{ROOT / 'engine/include'}"]
    # Unoptimised, parts of `core` name Rust's personality routine. No frame of ours may use it.
    trap = tmp_path / "trap.cpp"
    trap.write_text('extern "C" void rust_eh_personality() { __builtin_trap(); }')
    inputs = [HERE / "headers.cpp", trap, directory / "release" / ARCHIVE, "-pthread", "-ldl"]
    run_command(*native.cxx_compiler, *includes, *inputs, "-o", tmp_path / "program")
    program = lief.parse(tmp_path / "program")
    [entry] = [
        symbol
        for symbol in program.symbols
        if symbol.name.endswith("tinymemmgr_alloc_or") and symbol.value
    ]
    architecture = X86_64 if platform.machine() == "x86_64" else ARM64
    assert "stack" in load_function(program, architecture, entry).find_violations(), (
        "it keeps no frame"
    )
    native.check(tmp_path / "program", "failure_calls_the_handler_then_throws", inject=False)


def test_the_global_operators_are_opt_in(native):
    program = build_program(native, "headers.cpp", output="headers-alone")
    for scenario in list_scenarios(HERE / "headers.cpp"):
        native.check(program, scenario, inject=False)


def test_memory_resource(native):
    flags = ["-mmacosx-version-min=14.0"] if IS_MAC else []
    native.check(build_program(native, "pmr.cpp", *flags), inject=False)


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("tinymemmgr.h", "-x c -std=c89"),
        ("tinymemmgr_new_delete.hpp", "-x c++ -std=c++11 -fno-exceptions -fno-rtti"),
        ("tinymemmgr_new_delete.hpp", "-x c++ -std=c++20"),
    ],
)
def test_headers_compile_without_warnings(header, flags):
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror"]
    include = f"#include <{header}>\n"
    run_command("cc", *flags.split(), *strict, f"-I{ROOT / 'engine/include'}", "-", input=include)


@pytest.mark.parametrize("size", [16, 4096])
def test_a_plugin_with_thread_locals_opens_and_survives_closing(target, size):
    flags = ["-shared", "-fPIC", f"-DSCRATCH={size}"]
    plugin = build_program(target, "plugin.c", *flags, output=f"plugin-{size}.so")
    target.check(target.build(HERE / "plugin_host.c", "-ldl"), plugin, inject=False)


def test_the_plain_build_defines_and_needs_nothing_of_rust_or_libm():
    symbols = run_command("nm", "-g", ROOT / "target" / "release" / ARCHIVE)
    defined = re.findall(r"^[0-9a-f]+ \w _?(\S+)$", symbols, re.MULTILINE)
    declared = re.findall(r"(tinymemmgr_\w+)\(", (ROOT / "engine/include/tinymemmgr.h").read_text())
    assert {name for name in defined if "INITIALIZER" not in name} == set(declared)
    assert "rust" not in symbols and "Unwind" not in symbols


@pytest.mark.parametrize("flags", ["", "--cfg=bare -Cpanic=abort"], ids=["std", "no_std"])
def test_it_links_beside_other_rust(native, flags, tmp_path):
    other, program = tmp_path / "libother.a", tmp_path / "program"
    rustc = ["rustc", "--edition=2024", "--crate-type=staticlib", *flags.split()]
    run_command(*rustc, HERE / "other.rs", "-o", other)
    prefix = get_prefix(native)
    archive = prefix / "lib" / ARCHIVE
    compiler = ["cc", f"-I{PROGRAMS}", f"-I{prefix / 'include'}", "-pthread", "-o", program]
    for archives in ([archive, other], [other, archive]):
        run_command(*compiler, HERE / "beside_rust.c", *archives, "-ldl")
        native.check(program, inject=False)


def build_crate(directory, source, *arguments):
    """Builds a program named game on the Rust crate, in directory/target."""
    (directory / "Cargo.toml").write_text(f"""
        [workspace]
        [package]
        name = "game"
        edition = "2024"
        [[bin]]
        name = "game"
        path = {json.dumps(str(HERE / source))}
        [dependencies]
        libc = {{ version = "0.2", default-features = false }}
        tinymemmgr-alloc.path = {json.dumps(str(ROOT / "engine" / "rust"))}
        [profile.release]
        lto = true
        panic = "abort"
    """)
    shutil.copy(ROOT / "Cargo.lock", directory)
    cargo = ["cargo", "rustc", "--offline", "--target-dir", directory / "target"]
    run_command(*cargo, *arguments, cwd=directory)


def test_the_global_allocator_in_a_crate_that_also_links_the_c_library(native, tmp_path):
    build_crate(tmp_path, "rust_user.rs", "--", "-L", get_prefix(native) / "lib")
    native.check(tmp_path / "target" / "debug" / "game", inject=False)


def test_a_fiber_uses_the_cache_of_the_thread_that_resumed_it(linux, tmp_path):
    """Link-time optimisation inlines the fast paths into the fiber's loop."""
    triple = f"{platform.machine() if linux is NATIVE else 'aarch64'}-unknown-linux-gnu"
    linker = f"-Clinker={linux.c_compiler[0]}"
    build_crate(tmp_path, "fiber.rs", "--release", "--target", triple, "--", linker)
    linux.check(tmp_path / "target" / triple / "release" / "game", inject=False)


@pytest.fixture
def moved_prefix(native, tmp_path):
    if shutil.which("pkg-config") is None:
        pytest.skip("pkg-config is not installed")
    return shutil.copytree(get_prefix(native), tmp_path / "moved")


def test_pkg_config(native, moved_prefix, tmp_path):
    env = os.environ | {"PKG_CONFIG_PATH": str(moved_prefix / "lib" / "pkgconfig")}
    flags = run_command("pkg-config", "--cflags", "--libs", "tinymemmgr >= 0.1", env=env).split()
    run_command("cc", f"-I{PROGRAMS}", HERE / "interface.c", *flags, "-o", tmp_path / "program")
    native.check(tmp_path / "program", "system_blocks_are_accepted", inject=False)


def test_the_examples_build_with_cmake_and_run_on_the_pool(native, moved_prefix, tmp_path):
    if IS_MAC and subprocess.run(["pkg-config", "lua", "bullet"], check=False).returncode != 0:
        pytest.skip("Lua and Bullet are not installed")
    directory = tmp_path / "build"
    run_command("cmake", "-S", EXAMPLES, "-B", directory, f"-DCMAKE_PREFIX_PATH={moved_prefix}")
    run_command("cmake", "--build", directory)

    def read_metrics(example):
        lines = native.check(directory / example, inject=False).splitlines()
        return {name: int(value) for name, value in (line.split(": ") for line in lines)}

    lua, bullet = read_metrics("lua_hook"), read_metrics("bullet_hook")
    assert lua["total health"] == 247500 and lua["blocks in use"] > 15000
    # Each ball is a node of the example's list, and has a proxy and a tree node in Bullet.
    assert bullet["balls on the floor"] == 400 and bullet["blocks in use"] > 1200
    assert lua["blocks after shutdown"] == bullet["blocks after shutdown"] == 0


@pytest.mark.parametrize(
    ("requested_version", "is_found"),
    [("", True), ("0.1", True), ("0.2", True), ("0...9", True), ("0.0.1", False), ("9", False)],
)
def test_cmake_checks_the_version(native, tmp_path, requested_version, is_found):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.19)
        project(game NONE)
        find_package(tinymemmgr {requested_version} QUIET)
        message(STATUS "found: ${{tinymemmgr_FOUND}}")
    """)
    output = run_command("cmake", ".", f"-DCMAKE_PREFIX_PATH={get_prefix(native)}", cwd=tmp_path)
    assert f"found: {int(is_found)}" in output
