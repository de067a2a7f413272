"""The names of frames."""

import html
import re
import shutil
import struct
import subprocess

import pytest
from cli.support import linux_only
from heap_profile.support import (
    HERE,
    MIB,
    OPTIMISED,
    build_heap,
    get_largest_stack,
    read_profile,
    run_profile,
    sum_metric,
)
from targets import NATIVE

SHARED = [*OPTIMISED, "-shared", "-fPIC"]


def build_plugin(target, name, *flags):
    return target.build(HERE / "plugin.cpp", *SHARED, f"-DNAME={name}", *flags, output=f"{name}.so")


def test_late_plugins_keep_their_names_after_they_are_closed(target, sample):
    plugins = [build_plugin(target, name) for name in ["sounds", "textures", "sounds"]]
    profile = sample(target, build_heap(target), "load_and_unload_plugins", *plugins)
    for name, mib in ("sounds", 160), ("textures", 80):
        callers = [f"assets::{name}(unsigned long)", "plugin_entry", "use_and_close"]
        [stack] = [it for it in profile["stacks"] if callers[0] in it["frames"][:2]]
        assert stack["frames"][stack["frames"].index(callers[0]) :][:3] == callers
        assert stack["live_bytes"] == mib * MIB


@linux_only
@pytest.mark.parametrize(
    ("directory", "removal"), [("temp", "unlink"), (".mount_game", "truncate")]
)
def test_names_survive_a_file_that_vanishes(cli, tmp_path, directory, removal):
    """Truncation stands for the end of an AppImage's mount, after which open files fail too."""
    (tmp_path / directory).mkdir()
    plugin = shutil.copy(build_plugin(NATIVE, "sounds"), tmp_path / directory)
    arguments = [build_heap(NATIVE), "remove_plugin", plugin, removal, "records"]
    live = run_profile(cli, "--record=records", *arguments)
    for profile in live, read_profile(cli, "records"):
        assert get_largest_stack(profile)["frames"][0] == "assets::sounds(unsigned long)"


@linux_only
def test_names_come_from_debug_files_of_the_same_build_only(cli, sample, tmp_path):
    def get_first_frame(*flags):
        stack = get_largest_stack(read_profile(cli, "records", *flags))
        return re.sub("0x.*", "", stack["frames"][0]), "heap.c:" in (stack["locations"][0] or "")

    named, unnamed = ("allocate_large_block", True), ("game+", False)
    game, debug = shutil.copy(build_heap(NATIVE), tmp_path / "game"), tmp_path / "game.debug"
    subprocess.run(["objcopy", "--only-keep-debug", game, debug], check=True)
    subprocess.run(["objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", game], check=True)
    sample(NATIVE, game, "frames_of_each_kind", 0)
    assert get_first_frame() == named

    (tmp_path / "symbols/linux").mkdir(parents=True)
    debug.rename(tmp_path / "symbols/linux/any-name")
    other_build = build_heap(NATIVE, "-O1", output="heap-O1")
    for path in debug, tmp_path / "symbols/game":
        shutil.copy(other_build, path)
    assert (get_first_frame(), get_first_frame("--symbols=symbols")) == (unnamed, named)

    shutil.copy(other_build, game)
    assert (get_first_frame(), get_first_frame("--symbols=symbols")) == (unnamed, named)
    assert "is of another build" in cli("profile", "--from=records").stdout
    game.unlink()
    assert (
        f"{game} have no names, since that file is gone" in cli("profile", "--from=records").stdout
    )


def test_a_mach_o_program_is_found_by_its_uuid_in_a_dsym(darwin, cli, sample, tmp_path):
    game = shutil.copy(build_heap(darwin), tmp_path / "game")
    sample(darwin, game, "frames_of_each_kind", 0)
    dsym = tmp_path / "symbols/Game.app.dSYM/Contents/Resources/DWARF"
    dsym.mkdir(parents=True)
    game.rename(dsym / "Game")
    profile = read_profile(cli, "records", "--symbols=symbols")
    assert get_largest_stack(profile)["frames"][0] == "allocate_large_block"


def write_shared_cache(path, image_path, uuid, symbol_offset):
    """A dyld shared cache with one image, whose one symbol is `_cached_function`."""
    base, text, link_edit, size = 0x7FF8_0000_0000, 0x1000, 0x9000, 0xA000
    image = base + text

    def pack_segment(name, offset, length, sections=b""):
        bounds = base + offset, length, offset, length
        fields = 0x19, 72 + len(sections), name, *bounds, 5, 5, len(sections) // 80, 0
        return struct.pack("<2I16s4Q4I", *fields) + sections

    section = struct.pack("<16s16s2Q16xI12x", b"__text", b"__TEXT", image, 0x8000, 0x80000400)
    commands = [
        pack_segment(b"__TEXT", text, link_edit - text, section),
        pack_segment(b"__LINKEDIT", link_edit, size - link_edit),
        struct.pack("<2I16s", 0x1B, 24, uuid),
        struct.pack("<6I", 0x2, 24, link_edit, 1, link_edit + 16, 32),
    ]
    header = struct.pack("<8I", 0xFEEDFACF, 0x1000007, 3, 6, 4, sum(map(len, commands)), 0, 0)
    contents = bytearray(size)
    for offset, data in {
        0: struct.pack("<16s4I", b"dyld_v1  x86_64", 0x100, 1, 0x200, 1),
        0x100: struct.pack("<3Q2I", base, size, 0, 5, 5),
        0x200: struct.pack("<3Q2I", image, 0, 0, 0x300, 0),
        0x300: bytes(image_path),
        text: header + b"".join(commands),
        link_edit: struct.pack("<I2BHQ", 1, 0xF, 1, 0, image + symbol_offset),
        link_edit + 17: b"_cached_function",
    }.items():
        contents[offset : offset + len(data)] = data
    path.write_bytes(contents)


@linux_only
def test_a_library_with_no_file_is_named_from_a_shared_cache_of_its_build(cli, sample, tmp_path):
    uuid = bytes(range(16))
    plugin = build_plugin(NATIVE, "cached", f"-Wl,--build-id=0x{uuid.hex()}")
    plugin = shutil.copy(plugin, tmp_path / "libcached.dylib")
    sample(NATIVE, build_heap(NATIVE), "load_and_unload_plugins", plugin)
    plugin.unlink()
    (tmp_path / "dyld").mkdir()
    for cached_uuid, is_named in (uuid, True), (uuid[::-1], False):
        write_shared_cache(tmp_path / "dyld/dyld_shared_cache_x86_64", plugin, cached_uuid, 0x800)
        frames = get_largest_stack(read_profile(cli, "records", "--symbols=dyld"))["frames"]
        assert ("cached_function" in frames) == is_named


def test_a_perf_map_names_generated_code(cli, tmp_path):
    arguments = ["--symbols=.", build_heap(NATIVE), "write_perf_map"]
    frames = get_largest_stack(run_profile(cli, *arguments))["frames"]
    assert frames[:2] == ["allocate_large_block", "Player:Update (int)"]


@linux_only
def test_a_drivers_unnamed_frames_collapse_and_it_is_not_suggested(cli, tmp_path):
    driver = NATIVE.build(HERE / "driver.c", *SHARED, "-s", output="swrast_dri.so")
    arguments = [build_heap(NATIVE), "call_driver", driver]
    text = cli("profile", "--report=page.html", "--record=records", *arguments).stdout
    assert re.search(r"\n +swrast_dri.so \(unnamed frames\)\n +call_driver at ", text)
    assert "swrast_dri.so (unnamed frames)" in (tmp_path / "page.html").read_text()
    assert "--only" not in text + (tmp_path / "page.html").read_text()
    profile = read_profile(cli, "records")
    assert profile["modules"][0]["name"] == "swrast_dri.so" and "swrast_dri" not in profile["only"]
    assert sum("swrast_dri.so+0x" in it for it in get_largest_stack(profile)["frames"]) == 10


@linux_only
def test_a_plugin_that_was_opened_before_the_library_started_may_be_closed(sample):
    path = f'-DPLUGIN="{build_plugin(NATIVE, "sounds")}"'
    opener = NATIVE.build(HERE / "opener.c", *SHARED, path, output="opener.so")
    program = build_heap(NATIVE, "-Wl,--no-as-needed", opener, output="heap-with-opener")
    assert sum_metric(
        sample(NATIVE, program, "unload_early_plugin"), "(unknown code)", "allocations"
    )


def test_a_stripped_program_gets_offsets_and_no_wrong_names(target, sample):
    strip = "-Wl,-x" if target.is_darwin else "-s"
    program = build_heap(target, strip, "-g0", output="heap-stripped")
    frames = get_largest_stack(sample(target, program, "frames_of_each_kind", 0))["frames"]
    assert all(re.fullmatch(r"heap-stripped\+0x[0-9a-f]+", frame) for frame in frames[:4])


@linux_only
def test_symbols_stay_text(cli, tmp_path):
    name = '"><script>alert(1)</script>;\x1b[2J 7'
    rename = f"--redefine-sym=allocate_large_block={name}"
    subprocess.run(["objcopy", "-g", rename, build_heap(NATIVE), tmp_path / "game"], check=True)
    result = cli("profile", "--report", "page.html", "./game", "frames_of_each_kind", "0")
    page = (tmp_path / "page.html").read_text()
    assert "alert(1)" in result.stdout and "\x1b" not in result.stdout + page
    assert f'title="{html.escape(name[:26])}' in page and "<script" not in page
