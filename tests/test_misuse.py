"""A program's own heap errors: which of them abort, and when."""

import resource
import signal

import pytest

CHECKED = {"TINYMEMMGR_CHECK": 1}
# The misuses that any settings must catch at the call, each with the start of its message.
MISUSES = [
    ("free_twice_in_a_row", "double free of"),
    ("free_twice_with_another_between", "double free of"),
    ("free_twice_with_twenty_neighbours_between", "double free of"),
    ("free_twice_in_a_new_thread", "double free of"),
    ("free_again_after_the_pages_were_released", "double free of"),
    ("free_an_interior_pointer", "invalid free of"),
    ("free_a_misaligned_pointer", "invalid free of"),
    ("free_a_pointer_past_the_last_block", "invalid free of"),
    ("resize_a_freed_block", "double free of"),
    ("resize_an_interior_pointer", "invalid free of"),
    ("resize_an_interior_pointer_in_place", "invalid free of"),
]


def disable_core_files():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def expect_abort(target, misuse, message, env=None):
    """Returns whether the abort came before the misusing call returned."""
    program = target.build("misuse.c")
    result = target.run(program, "run_misuse", misuse, env=env, preexec_fn=disable_core_files)
    assert result.returncode == -signal.SIGABRT, result.stdout + result.stderr
    address = result.stdout.split()[0]
    lines = [line for line in result.stderr.splitlines() if not line.startswith("qemu:")]
    assert lines == [f"tinymemmgr: {message} {address} (block size 208)"]
    return "returned" not in result.stdout


@pytest.mark.parametrize("env", [None, CHECKED], ids=["default", "checked"])
@pytest.mark.parametrize("misuse,message", MISUSES)
def test_a_bad_free_aborts_at_the_call(target, misuse, message, env):
    assert expect_abort(target, misuse, message, env)


def test_most_double_frees_abort_with_twenty_random_frees_between(native):
    """The documented rate is 19 in 20. The pool's random base address varies it, so the bound is
    six standard deviations below the expected 192."""
    result = native.run(native.build("misuse.c"), "count_detected_double_frees")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == result.stderr.count("double free of") >= 175


def test_a_double_free_by_two_threads_aborts_once_both_have_ended(target):
    assert not expect_abort(target, "free_in_two_threads", "double free of")


def test_check_aborts_a_double_free_by_two_threads_at_the_call(target):
    assert expect_abort(target, "free_in_two_threads", "double free of", CHECKED)


@pytest.mark.parametrize("scenario", ["free_a_large_block_twice", "free_inside_a_large_block"])
def test_a_bad_free_of_a_large_block_aborts(linux, scenario):
    result = linux.run(linux.build("misuse.c"), scenario, preexec_fn=disable_core_files)
    assert result.returncode == -signal.SIGABRT
    assert f" free of {result.stdout.strip()} " in result.stderr


def test_check_finds_a_write_after_free_on_reuse(target):
    assert expect_abort(target, "write_after_free", "write after free to", CHECKED)


def test_check_leaves_a_correct_program_alone(target):
    target.check(target.build("misuse.c"), "run_correct_load", env=CHECKED)


def test_stray_writes_cannot_corrupt_the_allocator(target):
    target.check(target.build("misuse.c"), "write_out_of_bounds")


@pytest.mark.parametrize(
    "size,guard_page_index", [(32 << 10, 0), (130_000, 0), (200_000, 5), (256 << 10, 0)]
)
def test_a_stack_may_be_freed_with_its_guard_page_on(target, size, guard_page_index):
    program = target.build("misuse.c")
    target.check(program, "free_stacks_with_their_guard_pages", str(size), str(guard_page_index))


def test_the_base_is_random(target):
    program = target.build("misuse.c")
    gigabytes = {int(target.check(program, "print_an_address"), 16) >> 30 for _ in range(6)}
    assert len(gigabytes) >= 4
