"""What a program may leave on a freed block under glibc stays harmless. Each case runs on glibc
first, to show that it survives there."""

import pytest
from targets import KIB, MIB, list_scenarios

FIXED_THRESHOLDS = [
    {"MALLOC_MMAP_THRESHOLD_": 128 * KIB},
    {"GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={128 * KIB}"},
]


@pytest.mark.parametrize("method", ["mprotect", "syscall", "plugin"])
@pytest.mark.parametrize("scenario", list_scenarios("linux/guarded_stacks.c"))
def test_a_stack_may_be_freed_with_its_guard_page(glibc_target, scenario, method):
    source = "linux/guarded_stacks.c"
    program = glibc_target.build(source, "-ldl")
    if method == "plugin":
        method = glibc_target.build(source, "-DPLUGIN", "-shared", "-fPIC", output="guard.so")
    for env in FIXED_THRESHOLDS if scenario == "threshold_fixed_by_a_variable" else [{}]:
        for size in 160 * KIB, 256 * KIB, MIB, 8 * MIB:
            for inject in False, True:
                glibc_target.check(program, scenario, str(size), method, inject=inject, env=env)


@pytest.mark.parametrize("scenario", list_scenarios("linux/changed_pages.c"))
def test_a_block_may_be_freed_with_its_pages_changed(glibc_target, scenario):
    program = glibc_target.build("linux/changed_pages.c")
    for size in 192 * KIB, 4 * MIB:
        for inject in False, True:
            glibc_target.check(program, scenario, str(size), inject=inject)
