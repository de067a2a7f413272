"""Builds the game and its libraries in each of the ways that imports can be bound."""

import fcntl
import importlib.util
import subprocess
from dataclasses import replace
from pathlib import Path

from targets import IS_MAC, PROGRAMS, get_system_library_flags

HERE = Path(__file__).parent

ELF_STYLES = {
    "lazy": ["-Wl,-z,lazy"],
    "eager": ["-fno-plt", "-Wl,-z,now,-z,relro"],
}
MACH_O_STYLES = {"lazy": "-no_fixup_chains", "eager": "-fixup_chains"}
# The policy of dyld rules out chained fixups for a target as old as 11.0.
MIN_MACOS = {"lazy": "11.0", "eager": "13.0"}


def get_library_name(target, module):
    return f"lib{module}.dylib" if target.is_darwin else f"lib{module}.so"


def build_game(target, style="lazy", own_new=None, game_flags=()):
    """On macOS, `lazy` is a classic binary and `eager` has chained fixups. `own_new` names the
    module that replaces operator new."""
    directory = "-".join(["modules", style, own_new or "plain", *game_flags])

    if target.is_darwin:
        native_flags = [f"-Wl,{MACH_O_STYLES[style]}", f"-mmacosx-version-min={MIN_MACOS[style]}"]
        binding = native_flags if IS_MAC else []
    else:
        binding = ELF_STYLES[style]

    def get_flags(module):
        own = ["-DOWN_NEW", "-rdynamic", "-Wno-sized-deallocation", "-Wno-unknown-warning-option"]
        # The stamp of a build does not cover the headers here.
        stamp = max(header.stat().st_mtime_ns for header in HERE.glob("*.h"))
        # A tail call would leave the module out of the stack.
        common = [f"-DSTAMP={stamp}", "-fno-optimize-sibling-calls"]
        return [*common, *binding, *(own if module == own_new else [])]

    def build_library(module):
        name = get_library_name(target, module)
        compiling = [HERE / "library.cpp", "-fPIC", f"-DMODULE={module}", *get_flags(module)]
        if target.is_darwin and not IS_MAC:
            return link_with_lld(target, name, style, compiling, directory)
        own_name = f"-install_name,@rpath/{name}" if target.is_darwin else f"-soname,{name}"
        return target.build(*compiling, "-shared", f"-Wl,{own_name}", output=f"{directory}/{name}")

    engine, audio, _ = map(build_library, ["engine", "audio", "plugin"])
    linking = ["-Wl,-rpath,@loader_path"] if target.is_darwin else ["-Wl,-rpath,$ORIGIN", "-ldl"]
    arguments = [*get_flags("game"), *game_flags, engine, audio, *linking]
    return target.build(HERE / "game.cpp", *arguments, output=f"{directory}/game")


def link_with_lld(target, name, style, compiling, directory):
    """zig's linker cannot chain fixups, and leaves weak imports in an order that dyld misreads."""
    compiler = [word for word in target.cxx_compiler if word not in get_system_library_flags("cxx")]
    compiled = replace(target, cxx_compiler=compiler).build(
        *compiling, "-c", output=f"{directory}/{name}.o"
    )
    library = compiled.with_name(name)
    rust = subprocess.check_output(["rustc", "--print", "target-libdir"], text=True).strip()
    zig = Path(importlib.util.find_spec("ziglang").origin).parent
    command = [
        *(Path(rust).parent / "bin/rust-lld", "-flavor", "darwin", "-dylib", MACH_O_STYLES[style]),
        *("-arch", "x86_64", "-platform_version", "macos", *[MIN_MACOS[style]] * 2, "-w"),
        *("-install_name", f"@rpath/{name}", "-undefined", "dynamic_lookup", "-o", library),
        *(compiled, zig / "lib/libc/darwin/libSystem.tbd", PROGRAMS / "darwin/system-cxx.tbd"),
    ]
    with open(compiled) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists() or library.stat().st_mtime_ns < compiled.stat().st_mtime_ns:
            subprocess.run(command, check=True)
    return library
