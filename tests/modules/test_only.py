"""TINYMEMMGR_ONLY."""

import re
import struct

import pytest
from cli.support import get_only_line, linux_only
from modules.builds import HERE, build_game, get_library_name

ALL_METHODS = re.findall(r'^    \{"(.+?)",', (HERE / "module.h").read_text(), re.MULTILINE)
C_METHODS = [method for method in ALL_METHODS if not method.startswith("new")]
LC_DYLD_CHAINED_FIXUPS = struct.pack("<II", 0x80000034, 16)


def build_only_env(names, **others):
    return {f"TINYMEMMGR_{name}": value for name, value in {"ONLY": names, **others}.items()}


def parse_pooled_methods(output):
    """For each module that got a pool block, the methods by which it did."""
    lines = map(str.split, output.splitlines())
    return {module: methods for module, *methods in lines if methods}


@pytest.mark.parametrize("style", ["lazy", "eager"])
def test_only_the_named_modules_are_pooled(target, style):
    game = build_game(target, style)
    if target.is_darwin:
        is_chained = LC_DYLD_CHAINED_FIXUPS in game.with_name("libengine.dylib").read_bytes()
        assert is_chained == (style == "eager")
    for names, modules in [
        ("libengine", ["engine"]),
        ("libaudio.so: libplugin.dylib", ["audio", "plugin"]),
        (f"{game}:libengine", ["game", "engine"]),
    ]:
        output = target.check(game, "list_pooled_methods", env=build_only_env(names))
        assert parse_pooled_methods(output) == dict.fromkeys(modules, ALL_METHODS)


def test_without_it_every_module_is_pooled(target):
    output = target.check(build_game(target), "list_pooled_methods")
    assert parse_pooled_methods(output) == dict.fromkeys(
        ["game", "engine", "audio", "plugin"], ALL_METHODS
    )


def test_a_plugin_is_pooled_from_its_constructor_on_each_time_that_it_is_opened(target):
    target.check(build_game(target), "load_and_unload_plugin", env=build_only_env("libplugin"))


def test_a_plugin_loads_while_other_threads_allocate(target):
    target.check(
        build_game(target), "plugin_loads_among_threads", env=build_only_env("libengine:libplugin")
    )


@linux_only
def test_read_only_imports_are_read_only_afterwards(native):
    game = build_game(native, "eager")
    pages = native.check(game, "engine_pages")
    assert (
        "r--p" in pages
        and native.check(game, "engine_pages", env=build_only_env("libengine")) == pages
    )


@linux_only
def test_a_program_that_is_built_for_gprof_keeps_its_profiler(native, tmp_path):
    game = build_game(native, game_flags=["-pg"])
    native.check(game, "blocks_cross", env=build_only_env("libengine"), cwd=tmp_path)
    assert (tmp_path / "gmon.out").stat().st_size > 0


def test_blocks_cross_modules_in_both_directions(target):
    target.check(build_game(target), "blocks_cross", env=build_only_env("libengine"))


def test_the_new_handler_and_bad_alloc_still_work(target):
    result = target.run(build_game(target), "failures", env=build_only_env("libengine"))
    assert result.returncode == 0, result.stderr


def test_a_programs_own_operator_new_is_left_alone(target):
    game = build_game(target, own_new="game")
    output = target.check(game, "list_pooled_methods", env=build_only_env("libengine:libplugin"))
    assert parse_pooled_methods(output) == {"engine": C_METHODS, "plugin": C_METHODS}


def test_a_plugins_own_operator_new_is_left_alone_though_the_runtime_came_first(native):
    # A C program has no operators, so the plug-in's own come first in its search order.
    directory = build_game(native, own_new="plugin").parent
    first, plugin = (directory / get_library_name(native, name) for name in ["audio", "plugin"])
    host = native.build(HERE / "host.c", "-ldl", output="modules-host")
    native.check(host, first, plugin, env=build_only_env("libplugin"))


def test_an_executable_at_a_fixed_address(linux):
    game = build_game(linux, "eager", game_flags=["-fno-pie", "-no-pie"])
    output = linux.check(game, "list_pooled_methods", env=build_only_env("libengine"))
    assert parse_pooled_methods(output) == {"engine": ALL_METHODS}


def test_other_settings_apply(target):
    game = build_game(target)
    for others, expected in [
        ({"MAX_SIZE": 100}, {}),
        ({"OFF": 1}, {}),
        ({"CHECK": 1}, {"engine": ALL_METHODS}),
    ]:
        output = target.check(
            game, "list_pooled_methods", env=build_only_env("libengine", **others)
        )
        assert parse_pooled_methods(output) == expected


def test_a_name_that_matches_nothing_is_reported(target):
    result = target.run(
        build_game(target), "list_pooled_methods", env=build_only_env("libengin:libplugin")
    )
    assert parse_pooled_methods(result.stdout) == {"plugin": ALL_METHODS}
    assert "in game, libengin matches no module" in get_only_line(result.stderr)


@pytest.mark.parametrize("names", [",", "a," * 65])
def test_a_bad_list_is_ignored(native, names):
    result = native.run(build_game(native), "list_pooled_methods", env=build_only_env(names))
    assert len(parse_pooled_methods(result.stdout)) == 4
    assert "expected 1 to 64 names" in get_only_line(result.stderr)
