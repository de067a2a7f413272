"""Each slice of the shipped dylib, driven through its tuples."""

import random
import struct

import pytest
from darwin.macho import ARM64, ARM64E, X86_64, build_universal
from emulator.kernel import P_AFFINITY, P_TRANSLATED
from emulator.libsystem import INTROSPECTION, ZONE, ZONE_NAME_OFFSET
from emulator.process import LIBRARY_PATH, Process

# Odd, so that a type taken for options would ask for zeroing, and for more.
TYPE = 0x1234_5678_9ABC_DEF1
CLEAR, DEFAULT_ALIGNMENT = 1, 8
# Pooled, and too large to be zeroed unasked.
MEDIUM, LARGE = 2048, 320_000


def leave_dirty_blocks(process, size):
    blocks = [process.malloc(size) for _ in range(20)]
    for block in blocks:
        process.machine.write(block, b"\xaa" * size)
        process.free(block)


def is_zero(process, block, size):
    return process.machine.read(block, size) == bytes(size)


def check_family(process, prefix="", suffix=()):
    """Every allocating function, small and large, against every way of freeing."""
    zone, out = process.libmalloc.default_zone, process.machine.allocate_words([0])

    def call(name, *arguments):
        name = prefix + name.removeprefix("malloc_") if prefix else name
        return getattr(process, name)(*arguments, *suffix)

    def by_posix_memalign(size):
        assert call("posix_memalign", out, 64, size) % 2**32 == 0
        return process.machine.read_word(out)

    allocators = [
        (16, False, lambda size: call("malloc", size)),
        (16, True, lambda size: call("calloc", 2, size // 2)),
        (16, False, lambda size: call("realloc", 0, size)),
        (64, False, lambda size: call("aligned_alloc", 64, size)),
        (64, False, by_posix_memalign),
        (16, False, lambda size: call("malloc_zone_malloc", zone, size)),
        (16, True, lambda size: call("malloc_zone_calloc", zone, 2, size // 2)),
        (64, False, lambda size: call("malloc_zone_memalign", zone, 64, size)),
    ]
    for alignment, zeroes, allocate in allocators:
        for size in 64, MEDIUM, LARGE:
            leave_dirty_blocks(process, min(size, MEDIUM))
            block = allocate(size)
            assert process.is_pooled(block) == (size <= MEDIUM) and block % alignment == 0
            assert process.malloc_size(block) >= size
            assert is_zero(process, block, size) or not (zeroes or size <= 1024)
            process.machine.write(block, b"contents")
            block = call("malloc_zone_realloc", zone, call("realloc", block, size * 2), 24)
            assert process.machine.read(block, 8) == b"contents"
            call("malloc_zone_free", zone, block)
            call("free", allocate(size))
    for block in call("valloc", 40), call("malloc_zone_valloc", zone, 40):
        assert process.is_pooled(block) and block % 16384 == 0
        call("free", block)
    assert (process.count_live_blocks(), process.libmalloc.sizes) == (0, {})


@pytest.mark.parametrize("macos_version", [11, 26])
def test_the_untyped_family(architecture, macos_version):
    process = Process(architecture, macos_version).initialize()
    assert ("malloc_type_malloc" in process.replacements) == (macos_version == 26)
    check_family(process)


def test_the_typed_family(process):
    check_family(process, "malloc_type_", [TYPE])


@pytest.mark.parametrize(
    "macos_version,name,tail",
    [
        (15, "malloc_zone_malloc_with_options_np", lambda options: [options]),
        (15, "malloc_type_zone_malloc_with_options_np", lambda options: [options, TYPE]),
        (15, "malloc_type_zone_malloc_with_options_internal", lambda options: [TYPE, options]),
        (26, "malloc_zone_malloc_with_options", lambda options: [options]),
        (26, "malloc_type_zone_malloc_with_options", lambda options: [TYPE, options]),
    ],
)
def test_options_in_each_argument_order(architecture, macos_version, name, tail):
    process = Process(architecture, macos_version).initialize()

    def allocate(zone, alignment, size, options):
        return getattr(process, name)(zone, alignment, size, *tail(options))

    for zone, alignment in (0, 0), (0, DEFAULT_ALIGNMENT), (process.libmalloc.default_zone, 64):
        leave_dirty_blocks(process, MEDIUM)
        block = allocate(zone, alignment, MEDIUM, CLEAR)
        assert process.is_pooled(block) and is_zero(process, block, MEDIUM) and block % 64 == 0
        assert process.is_pooled(allocate(zone, alignment, MEDIUM, 0))
    assert process.is_pooled(allocate(0, DEFAULT_ALIGNMENT, 65, 0))
    custom_zone, unknown_option = process.machine.allocate_words([0]), 4
    for request in (
        (custom_zone, 0, 64, 0),
        (0, 0, LARGE, CLEAR),
        (0, 0, 64, unknown_option),
        (0, 64, 65, 0),
    ):
        assert allocate(*request) in process.libmalloc.sizes
    assert process.libmalloc.forwarded_options == [0, CLEAR, unknown_option, 0]


def test_calls_before_the_initializer_and_their_blocks_after_it(architecture):
    process = Process(architecture)
    zone = process.libmalloc.default_zone
    early = [process.malloc(40), process.calloc(1, 40), process.malloc_zone_malloc(zone, 40)]
    early += [process.malloc_type_malloc(40, TYPE), process.realloc(process.malloc(8), 40)]
    process.free(0)
    assert process.libmalloc.sizes == dict.fromkeys(early, 40) and not process.kernel.mapped

    process.initialize()
    ours = process.malloc(40)
    assert process.is_pooled(ours) and [process.malloc_size(block) for block in early] == [40] * 5
    process.free(early[0])
    process.free(process.reallocf(early[1], 80))
    process.call_zone(zone, "free", process.call_zone(zone, "realloc", early[2], 80))
    process.malloc_zone_batch_free(
        zone, process.machine.allocate_words([early[3], ours, early[4]]), 3
    )
    assert (process.count_live_blocks(), process.libmalloc.sizes) == (0, {})


def check_threads(process):
    """Interleaved threads free each other's blocks, and allocate between destructor passes."""
    generator, machine, live = random.Random(1), process.machine, {}
    threads = [process.threads.start_thread() for _ in range(4)]

    def allocate():
        content = generator.randbytes(generator.choice([16, 48, 200, 1000]))
        block = process.malloc(len(content))
        assert process.is_pooled(block) and block not in live
        machine.write(block, content)
        live[block] = content

    def free():
        block = generator.choice(list(live))
        content = live.pop(block)
        assert machine.read(block, len(content)) == content
        process.free(block)

    for _ in range(1000):
        machine.thread = generator.choice(threads)
        (free if live and generator.random() < 0.45 else allocate)()
    for machine.thread in threads:
        process.threads.exit_thread(after_each_pass=lambda: (allocate(), free()))
    process.threads.start_thread()
    assert process.count_live_blocks() == len(live)


def test_threads_and_their_destructors(process):
    check_threads(process)


def test_our_zones_callbacks(process):
    [zone] = process.libmalloc.zones
    word, call = process.machine.read_word, process.call_zone
    assert word(zone + ZONE["version"]) % 2**32 == 10
    assert all(word(zone + offset) for offset in ZONE.values())
    assert all(word(word(zone + ZONE["introspect"]) + offset) for offset in INTROSPECTION.values())
    for size in 40, LARGE:
        blocks = [
            call(zone, "malloc", size),
            call(zone, "calloc", 1, size),
            call(zone, "memalign", 64, size),
        ]
        for block in blocks:
            assert (call(zone, "size", block) >= size) == (size == 40)
            assert call(zone, "claimed_address", block + 1) % 2**32 == (size == 40)
        call(zone, "free", call(zone, "realloc", blocks[0], 3 * size))
        call(zone, "free_definite_size", blocks[1], size)
        call(zone, "free", blocks[2])
    for address in 0, 1, 2**63 + 0x127, 2**64 - 1:
        assert call(zone, "size", address) == process.malloc_size(address) == 0
    batch = process.machine.allocate_words([0] * 5)
    assert call(zone, "batch_malloc", 40, batch, 5) % 2**32 == process.count_live_blocks() == 5
    call(zone, "batch_free", batch, 5)
    assert call(zone, "good_size", 33) == process.malloc_good_size(33) == 48
    assert (process.count_live_blocks(), process.libmalloc.sizes) == (0, {})


@pytest.mark.parametrize("callback", ["force_unlock", "reinit_lock"], ids=["parent", "child"])
def test_fork(process, callback):
    [zone], block = process.libmalloc.zones, process.malloc(40)
    process.call_zone(zone, "force_lock")
    process.call_zone(zone, callback)
    process.free(block)
    assert process.is_pooled(process.malloc(400))


@pytest.mark.parametrize("can_wrap", [True, False])
def test_the_default_zone_reports_the_size_of_its_blocks(architecture, can_wrap):
    process = Process(architecture)
    process.kernel.allows_mprotect = can_wrap
    zone = process.initialize().libmalloc.default_zone
    block = process.malloc_zone_malloc(zone, 48)
    assert process.is_pooled(block) == can_wrap and process.call_zone(zone, "size", block) == 48
    process.call_zone(zone, "free", block)
    process.malloc_zone_free(zone, process.malloc(48))
    assert (process.count_live_blocks(), process.libmalloc.sizes) == (0, {})


def test_the_pool_is_off_under_the_sanitizer_zone(architecture):
    """libmalloc removes the variable that enables this zone before any initializer runs."""
    process = Process(architecture)
    name = process.machine.allocate(b"SanitizerMallocZone\0")
    process.machine.write_word(process.libmalloc.default_zone + ZONE_NAME_OFFSET, name)
    assert process.initialize().malloc(40) in process.libmalloc.sizes


UNIVERSAL = build_universal([X86_64, ARM64])


@pytest.mark.parametrize(
    "parent,library,child,cpu_preference,inherits",
    [
        ("arm64", UNIVERSAL, ARM64, None, True),
        ("arm64", UNIVERSAL, X86_64, None, True),
        ("x86_64", UNIVERSAL, UNIVERSAL, "preference", True),
        ("arm64", UNIVERSAL, ARM64E, None, False),
        ("arm64", UNIVERSAL, build_universal([ARM64, ARM64E]), None, False),
        ("x86_64", UNIVERSAL, build_universal([X86_64, ARM64E]), None, False),
        ("arm64", UNIVERSAL, b"#!/bin/sh\n", None, False),
        ("arm64", UNIVERSAL, UNIVERSAL[:30], None, False),
        ("arm64", ARM64, UNIVERSAL, None, True),
        ("arm64", ARM64, UNIVERSAL, "preference", False),
        ("arm64", ARM64, UNIVERSAL, "affinity", False),
        ("x86_64", X86_64, UNIVERSAL, None, True),
        ("x86_64", X86_64, UNIVERSAL, "rosetta", False),
        ("x86_64", UNIVERSAL, UNIVERSAL, "rosetta", True),
        ("arm64", ARM64, X86_64, None, False),
        ("x86_64", X86_64, ARM64, None, False),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_a_child_inherits_only_a_library_that_it_can_load(
    parent, library, child, cpu_preference, inherits
):
    process, entry = Process(parent).initialize(), f"DYLD_INSERT_LIBRARIES={LIBRARY_PATH}"
    process.libc.files = {LIBRARY_PATH: library, "/child": child}
    path, environment = (
        process.machine.allocate(b"/child"),
        process.machine.allocate_strings(["A=1", entry, "B=2"]),
    )
    process.kernel.process_flags = {"affinity": P_AFFINITY, "rosetta": P_TRANSLATED}.get(
        cpu_preference, 0
    )
    process.libc.is_loader_locked = True
    if cpu_preference == "preference":
        process.posix_spawn(0, path, 0, process.machine.allocate(X86_64[4:8]), 0, environment)
    else:
        process.execve(path, 0, environment)
    assert process.libc.launches == [["A=1", entry, "B=2"] if inherits else ["A=1", "B=2"]]


def test_the_harness_fails_on_a_wrong_tuple(architecture):
    process = Process(architecture).initialize()
    machine = process.machine
    machine.write_word(machine.get_tuple_address("calloc"), process.replacements["malloc"])
    process.replacements = machine.get_replacements()
    with pytest.raises(AssertionError):
        check_family(process)


def test_the_harness_fails_on_a_wrong_mask():
    process = Process("arm64")
    mrs_tpidrro, clear_3_bits, clear_1_bit, registers = 0xD53BD060, 0x927DF000, 0x927FF800, 0x3FF
    text = process.machine.get_section_range("__text")
    code = struct.unpack(f"<{len(text) // 4}I", process.machine.read(text.start, len(text)))
    masks = [
        index
        for index, instruction in enumerate(code)
        if instruction & ~registers == clear_3_bits
        and mrs_tpidrro | instruction >> 5 & 31 in code[max(index - 8, 0) : index]
    ]
    assert masks
    for index in masks:
        process.machine.write(
            text[4 * index], struct.pack("<I", clear_1_bit | code[index] & registers)
        )
    process.machine.cpu_numbers = iter(lambda: 6, None)
    with pytest.raises(AssertionError):
        check_threads(process.initialize())
