"""The command, and the programs that its tests launch."""

import pytest
from cli.support import COMMAND, HERE, TARGET, Cli

VARIANTS = {
    "static": ["-static"],
    "sanitized": ["-fsanitize=address"],
    "own-asan": ["-fsanitize=address", "-static-libasan"],
    "musl": ["-Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1"],
    "own-malloc": [HERE / "own_malloc.c"],
    "built-in-allocator": ["-Wl,--defsym=mi_malloc=main"],
}


@pytest.fixture
def cli(tmp_path):
    return Cli(COMMAND, tmp_path)


def build(name, source, *flags):
    return TARGET.build(HERE / source, *flags, output=f"cli/{name}")


@pytest.fixture(scope="session")
def game():
    return build("game", "game.c")


@pytest.fixture(scope="session")
def scripted_game():
    return build("scripted_game", "scripted_game.c")


@pytest.fixture(scope="session")
def variant():
    """The game, built in one of the ways that keep the pool out."""
    return lambda kind: build(kind, "game.c", *VARIANTS[kind])


@pytest.fixture(scope="session")
def overlay():
    return build("overlay.so", "overlay.c", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def rival():
    return build("rival.so", "own_malloc.c", "-shared", "-fPIC")


@pytest.fixture(scope="session")
def sandbox():
    return build("sandbox", "sandbox.c")


@pytest.fixture(scope="session")
def steam_chain():
    """The arguments that Steam inserts before a game. As with Steam, the first cannot be pooled."""
    return [build("reaper", "reaper.c", "-static"), "SteamLaunch", "AppId=1", "--"]
