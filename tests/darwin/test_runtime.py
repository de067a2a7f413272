"""The shipped dylib under Apple's dyld, libmalloc and Objective-C runtime."""

import json

import pytest
from targets import IS_MAC, MAC_COMMAND, get_system_library_flags, list_scenarios


@pytest.mark.parametrize("nano", [0, 1], ids=["magazine", "nano"])
@pytest.mark.parametrize("scenario", list_scenarios("darwin/zones.c"))
def test_zones(darwin, scenario, nano):
    darwin.check(darwin.build("darwin/zones.c", "-fblocks"), scenario, env={"MallocNanoZone": nano})


def test_the_systems_zones_keep_their_order(darwin):
    program, env = darwin.build("darwin/zone_names.c"), {"MallocNanoZone": 1}
    baseline = darwin.check(program, env=env, inject=False)
    assert baseline.endswith("pooled: 0\n")
    assert darwin.check(program, env=env) == baseline.replace("pooled: 0", "pooled: 1")


@pytest.mark.parametrize("scenario", list_scenarios("darwin/objects.m"))
def test_objective_c(darwin, scenario):
    runtime = ["-lobjc"] if IS_MAC else get_system_library_flags("objc")
    darwin.check(darwin.build("darwin/objects.m", *runtime), scenario)


@pytest.mark.parametrize(
    "scenario,order",
    [
        ("blocks_pass_between_interposers", "{ours}:{theirs}"),
        ("blocks_pass_between_interposers", "{theirs}:{ours}"),
        ("blocks_from_before_our_initializer", "{theirs}:{ours}"),
    ],
)
def test_beside_another_interposer(darwin, scenario, order):
    interposer = darwin.build("darwin/interposer.c", "-shared", output="interposer.dylib")
    env = {darwin.injection_variable: order.format(ours=darwin.library, theirs=interposer)}
    darwin.check(darwin.build("darwin/two_interposers.c"), scenario, env=env)


def check_pool_is_off(darwin, tmp_path, env, reason):
    """The pool serves nothing, and the statistics give the reason."""
    program, stats = darwin.build("darwin/launcher.c"), tmp_path / "stats.json"
    assert darwin.check(program, env={"TINYMEMMGR_STATS": stats}).startswith("pooled")
    assert "off_reason" not in json.loads(stats.read_text())
    result = darwin.run(program, env=env | {"TINYMEMMGR_STATS": stats})
    assert result.returncode == 0 and result.stdout.startswith("plain")
    assert reason in json.loads(stats.read_text())["off_reason"]
    assert reason in darwin.run(program, env=env | {"TINYMEMMGR_STATS": 1}).stderr


@pytest.mark.parametrize("order", ["{theirs}:{ours}", "{ours}:{theirs}"])
def test_a_program_with_its_own_default_zone_keeps_it(darwin, tmp_path, order):
    allocator = darwin.build("darwin/own_zone.c", "-shared", output="own_zone.dylib")
    env = {darwin.injection_variable: order.format(ours=darwin.library, theirs=allocator)}
    check_pool_is_off(darwin, tmp_path, env, "an allocator of its own")


@pytest.mark.parametrize("variable", ["MallocStackLogging", "MallocScribble", "MallocGuardEdges"])
def test_the_pool_is_off_under_a_debugging_variable(darwin, tmp_path, variable):
    check_pool_is_off(darwin, tmp_path, {variable: 1}, "heap debugging tool")


@pytest.mark.parametrize("name", ["libgmalloc.dylib", "liboainject.dylib"])
def test_the_pool_is_off_beside_a_debugging_library(darwin, tmp_path, name):
    stub = darwin.build("darwin/interposer.c", "-shared", output=name)
    env = {darwin.injection_variable: f"{darwin.library}:{stub}"}
    check_pool_is_off(darwin, tmp_path, env, "heap debugging tool")


def test_scribbling_reaches_small_blocks(darwin):
    darwin.check(darwin.build("darwin/scribble.c"), env={"MallocScribble": 1})


def test_status_names_the_debugging_tool(darwin, tmp_path):
    program, options = darwin.build("darwin/launcher.c"), {"inject": False}
    options["env"] = {"XDG_DATA_HOME": tmp_path, "MallocScribble": 1}
    result = darwin.run(MAC_COMMAND, "run", "--require", program, **options)
    assert result.returncode != 0 and result.stdout.startswith("plain")
    assert "heap debugging tool" in result.stderr
    assert "heap debugging tool" in darwin.run(MAC_COMMAND, "status", **options).stdout


def test_memory_is_released_after_vm_copy(darwin):
    darwin.check(darwin.build("darwin/copy_on_write.c"))
