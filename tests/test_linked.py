"""Shipping the library inside a game, which then needs no wrapper and no variables."""

import shutil

import pytest


@pytest.fixture
def build_game(target, tmp_path):
    """Builds a bundle, with the library in Contents/Frameworks."""

    def build_bundle(*flags):
        origin = "@executable_path" if target.is_darwin else "$ORIGIN"
        link = [target.library, f"-Wl,-rpath,{origin}/../Frameworks"]
        program = target.build("linked.c", *link, *flags, output="".join(["linked", *flags]))
        for name, file in ("MacOS", program), ("Frameworks", target.library):
            (directory := tmp_path / "My Game.app" / "Contents" / name).mkdir(parents=True)
            shutil.copy(file, directory)
        return directory.parent / "MacOS" / program.name

    return build_bundle


def test_a_stripped_game_is_pooled_with_its_own_settings(target, build_game):
    assert target.check(build_game("-Wl,-x" if target.is_darwin else "-s"), inject=False) == "256\n"


def test_the_environment_overrides_the_games_settings(target, build_game):
    assert target.check(build_game(), inject=False, env={"TINYMEMMGR_MAX_SIZE": 64}) == "64\n"


def test_a_line_that_is_no_setting_is_named(target, build_game):
    result = target.run(build_game("-DINVALID_SETTING"), inject=False)
    assert result.stdout == "256\n"
    [line] = result.stderr.splitlines()
    assert '"TINYMEMMGR_OFF = 1"' in line


def test_a_game_that_links_the_library_may_be_injected_too(target, build_game):
    assert target.check(build_game()) == "256\n"
