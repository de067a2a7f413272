"""The dynamic loader, old C libraries, and other allocators in the same process."""

import json
import re
import shutil

import lief
import pytest
from targets import NEW_GLIBC, OLD_GLIBC, PROGRAMS, list_scenarios

SHARED = ["-shared", "-fPIC"]
JEMALLOC = "libjemalloc.so.2"


def check_loading(target, scenario, *flags, output=None, env=None):
    plugin = target.build("linux/plugin.c", *SHARED, output="plugin.so")
    program = target.build("linux/loading.c", "-ldl", *flags, output=output)
    env = {"PLUGIN": plugin, "LIBRARY": target.library} | (env or {})
    target.check(program, scenario, env=env, inject=scenario != "opened_late")


@pytest.mark.parametrize("scenario", list_scenarios("linux/loading.c"))
def test_loading(linux, scenario):
    check_loading(linux, scenario)


@pytest.mark.parametrize("scenario", list_scenarios("linux/loading.c"))
def test_loading_with_a_newer_glibc(scenario):
    check_loading(NEW_GLIBC, scenario)


# There `dlsym` itself takes the first key.
@pytest.mark.parametrize(
    "scenario", [name for name in list_scenarios("linux/loading.c") if "first_key" not in name]
)
def test_loading_with_the_oldest_glibc(scenario):
    check_loading(OLD_GLIBC, scenario)


@pytest.mark.parametrize("scenario", list_scenarios("threads.c"))
def test_threads_with_the_oldest_glibc(scenario):
    OLD_GLIBC.check(OLD_GLIBC.build("threads.c", "-ldl"), scenario, "200")


def test_a_plugin_opened_before_the_library_starts(linux):
    early = linux.build("linux/early_dlopen.c", *SHARED, output="libearly_dlopen.so")
    check_loading(linux, "a_deep_bound_plugin", "-Wl,--no-as-needed", early, output="loading-early")


def test_two_copies_of_the_library(linux, tmp_path):
    copy = shutil.copy(linux.library, tmp_path / "libcopy.so")
    check_loading(linux, "a_deep_bound_plugin", env={"LD_PRELOAD": f"{linux.library}:{copy}"})


def build_shared_library(target, source, *flags):
    name = "-".join([source, *(re.sub(r"\W", "", flag) for flag in flags)])
    return target.build(f"linux/{source}.c", *SHARED, *flags, output=f"lib{name}.so")


@pytest.mark.parametrize(
    "build_arguments,pooled_ahead,pooled_behind",
    [
        (["malloc_wrapper"], True, True),
        (["malloc_wrapper", "-DTO_LIBC"], True, False),
        (["bump_allocator"], True, False),
        (["bump_allocator", "-Wl,--hash-style=sysv"], True, False),
        (["bump_allocator", "-DPRIVATE_FREE"], False, False),
    ],
    ids=str,
)
def test_preloaded_ahead_of_and_behind_another(linux, build_arguments, pooled_ahead, pooled_behind):
    program, other = (
        linux.build("linux/other_allocators.c"),
        build_shared_library(linux, *build_arguments),
    )
    orders = [f"{linux.library}:{other}", f"{other}:{linux.library}"]
    outputs = [linux.check(program, env={"LD_PRELOAD": order}) for order in orders]
    assert [output == "pooled\n" for output in outputs] == [pooled_ahead, pooled_behind]


@pytest.mark.parametrize(
    "name,flags",
    [
        ("own-malloc", ["linux/bump_allocator.c"]),
        ("own-malloc-sysv", ["linux/bump_allocator.c", "-Wl,--hash-style=sysv"]),
        ("own-libc-free", ["linux/bump_allocator.c", "-DPRIVATE_FREE"]),
        ("links-jemalloc", ["-Wl,--no-as-needed", f"-l:{JEMALLOC}"]),
    ],
)
def test_a_program_with_its_own_allocator_keeps_it(native, name, flags, tmp_path):
    flags = [PROGRAMS / flag if flag.endswith(".c") else flag for flag in flags]
    program = native.build("linux/other_allocators.c", *flags, output=name)
    assert native.check(program) == "not pooled\n"
    stats = tmp_path / "stats.json"
    native.check(program, env={"TINYMEMMGR_STATS": stats})
    assert json.loads(stats.read_text())["pooled_allocations"] == 0


@pytest.mark.parametrize("is_linked", [True, False], ids=["linked", "preloaded"])
def test_a_later_plugin_may_free_through_jemalloc(native, is_linked):
    flags = ["-Wl,--no-as-needed", f"-l:{JEMALLOC}"] if is_linked else []
    program = native.build("linux/late_plugin.c", "-ldl", *flags, output=f"late-{is_linked}")
    plugin = build_shared_library(native, "late_plugin", "-DPLUGIN")
    env = {} if is_linked else {"LD_PRELOAD": f"{native.library}:{JEMALLOC}"}
    assert native.check(program, plugin, env=env) == "not pooled\n"


def test_a_linked_allocator_is_kept_whatever_its_names(linux):
    allocator = build_shared_library(linux, "bump_allocator")
    program = linux.build(
        "linux/other_allocators.c", "-Wl,--no-as-needed", allocator, output="chooses"
    )
    assert linux.check(program) == "not pooled\n"


@pytest.mark.parametrize("start", ["PLAIN", "EARLY"])
@pytest.mark.parametrize(("off", "owner"), [("1", "libc.so.6"), ("0", "libtinymemmgr.so")])
def test_glibcs_symbols_change_only_if_the_pool_is_on(linux, start, off, owner):
    program = linux.build("linux/owner_of_free.c", "-ldl", f"-D{start}", output=f"owner-{start}")
    assert linux.check(program, "libc.so.6", env={"TINYMEMMGR_OFF": off}).endswith(f"/{owner}\n")


def test_a_glibc_whose_free_is_an_indirect_function(linux):
    glibc = build_shared_library(linux, "ifunc_glibc")
    program = linux.build("linux/owner_of_free.c", "-ldl")
    output = linux.check(program, glibc, env={"LD_PRELOAD": f"{linux.library}:{glibc}"})
    assert output == f"pooled\n{linux.library}\n"


def test_a_cxx_program_keeps_an_allocator_that_has_its_operators(native):
    env = {"LD_PRELOAD": f"{native.library}:{JEMALLOC}"}
    native.check(native.build("linux/mismatched_delete.cpp"), env=env)


def test_the_next_allocator_may_define_only_four_functions(glibc_target):
    allocator = build_shared_library(glibc_target, "minimal_allocator")
    env = {"LD_PRELOAD": f"{glibc_target.library}:{allocator}"}
    glibc_target.check(glibc_target.build("linux/large_blocks.c"), "four_functions", env=env)


def test_the_next_allocator_gets_only_the_programs_own_calls(glibc_target):
    spy = build_shared_library(glibc_target, "next_allocator", "-DSPY")
    env = {"LD_PRELOAD": f"{glibc_target.library}:{spy}"}
    glibc_target.check(glibc_target.build("linux/next_allocator.c"), env=env)


def test_the_programs_clock_gettime_may_lock_and_allocate(glibc_target):
    glibc_target.check(glibc_target.build("linux/hooked_clock.c"))


def test_the_library_has_minimal_loader_requirements(linux):
    library = lief.ELF.parse(linux.library)
    assert set(library.libraries) <= {"libc.so.6", "libpthread.so.0", "libdl.so.2"}
    requirements = library.symbols_version_requirement
    versions = {
        version.name
        for requirement in requirements
        for version in requirement.get_auxiliary_symbols()
    }
    assert max([int(part) for part in re.findall(r"\d+", name)] for name in versions) <= [2, 17]
    assert library.get(lief.ELF.Segment.TYPE.TLS).virtual_size <= 32
    assert not library.get(lief.ELF.Segment.TYPE.GNU_STACK).has(lief.ELF.Segment.FLAGS.X)
