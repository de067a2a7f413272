"""Mapping and releasing memory, under the rules of the kernel model."""

import pytest
from emulator.kernel import CLOCK_UPTIME_RAW_APPROX
from emulator.process import Process

MIB = 1 << 20
# Blocks of this size straddle pages.
BLOCK_SIZE = 5000
CONTENT = b"\x11" * BLOCK_SIZE


def fill_heap(process, total_size=4 * MIB):
    """Checks that each new block is zero, and on pages that count in the footprint."""
    blocks, kernel = [], process.kernel
    for _ in range(total_size // BLOCK_SIZE):
        blocks.append(block := process.calloc(1, BLOCK_SIZE))
        pages = {get_page(process, address) for address in (block, block + BLOCK_SIZE - 1)}
        assert pages <= kernel.mapped.keys() and not pages & kernel.reusable
        assert process.machine.read(block, BLOCK_SIZE) == bytes(BLOCK_SIZE)
        process.machine.write(block, CONTENT)
    return blocks


def get_page(process, address):
    return address - address % process.kernel.page_size


def free_all_except(process, blocks, survivors):
    for block in sorted(set(blocks) - set(survivors)):
        process.free(block)


def pick_survivors(blocks):
    """A live block in every other MiB keeps the pool from unmapping its range."""
    return list({block // MIB: block for block in blocks if block // MIB % 2}.values())


def check_heap(process, survivors):
    """The pool reports no less than the kernel counts, and the released pages can be reused."""
    assert process.get_resident_bytes() >= process.kernel.get_footprint() - MIB // 8
    assert all(process.machine.read(block, BLOCK_SIZE) == CONTENT for block in survivors)
    fill_heap(process)


def shadow_by_fork(process, _blocks):
    [zone] = process.libmalloc.zones
    process.call_zone(zone, "force_lock")
    process.kernel.share_with_child()
    process.call_zone(zone, "force_unlock")


def shadow_as_source(process, blocks):
    for block in blocks[::20]:
        process.kernel.copy_from(get_page(process, block))


def shadow_as_destination(process, blocks):
    for index, block in enumerate(blocks):
        if index % 32:
            process.kernel.copy_to(get_page(process, block))


def test_the_idle_pages_of_a_sparse_heap_are_marked_reusable(process):
    blocks = fill_heap(process)
    peak_footprint, mapping_count = process.kernel.get_footprint(), process.kernel.mapping_count
    free_all_except(process, blocks, blocks[::20])
    process.release_now()
    assert process.kernel.reusable and process.kernel.mapping_count == mapping_count
    assert process.get_resident_bytes() < peak_footprint / 2 + MIB // 4
    assert process.kernel.get_footprint() < peak_footprint / 2
    check_heap(process, blocks[::20])


def test_the_heap_grows_by_whole_segments(process):
    mapping_count = process.kernel.mapping_count
    fill_heap(process)
    assert process.kernel.mapping_count - mapping_count <= 6


@pytest.mark.parametrize(
    "shadow,is_requested",
    [(shadow_by_fork, False), (shadow_as_source, True), (shadow_as_destination, False)],
)
def test_free_segments_are_released_although_shadowed(architecture, shadow, is_requested):
    process = Process(architecture, macos_version=13).initialize()
    blocks = fill_heap(process, 8 * MIB)
    peak_footprint, survivors = process.kernel.get_footprint(), pick_survivors(blocks)
    shadow(process, blocks)
    free_all_except(process, blocks, survivors)
    if is_requested:
        process.release_now()
    else:
        process.allocate_for(4000)
    # The segments with a survivor are half of the heap, and `allocate_for` uses one more.
    assert process.kernel.get_footprint() < peak_footprint / 2 + 1.5 * MIB
    check_heap(process, survivors)


@pytest.mark.parametrize("shadow", [shadow_by_fork, shadow_as_source, shadow_as_destination])
def test_pages_that_the_kernel_keeps_are_not_reported_as_released(architecture, shadow):
    process = Process(architecture, macos_version=13).initialize()
    blocks = fill_heap(process)
    peak_footprint = process.kernel.get_footprint()
    shadow(process, blocks)
    free_all_except(process, blocks, blocks[::20])
    process.release_now()
    assert process.kernel.get_footprint() > 0.75 * peak_footprint
    check_heap(process, blocks[::20])


def test_from_macos_14_copying_a_block_does_not_pin_its_segment(process):
    blocks = fill_heap(process)
    peak_footprint = process.kernel.get_footprint()
    shadow_as_source(process, blocks)
    free_all_except(process, blocks, blocks[::20])
    process.release_now()
    assert process.kernel.get_footprint() < peak_footprint / 2


def test_copying_from_a_file_leaves_a_block_anonymous(process):
    block = process.malloc(128 << 10)
    process.kernel.copy_to(block, is_from_file=True)
    assert process.is_pooled(block) and not process.kernel.mapped[block].is_file_backed


def test_memory_is_released_under_rosetta():
    process = Process("x86_64", is_translated=True).initialize()
    blocks = fill_heap(process)
    peak_footprint, survivors = process.kernel.get_footprint(), pick_survivors(blocks)
    free_all_except(process, blocks, survivors)
    process.release_now()
    assert process.kernel.get_footprint() < peak_footprint / 5
    assert process.kernel.madvise_count == 0
    check_heap(process, survivors)


def test_the_pool_opens_and_grows_where_hints_are_ignored(architecture):
    process = Process(architecture)
    process.kernel.ignores_hints = True
    assert process.is_pooled(process.initialize().malloc(40))
    assert all(map(process.is_pooled, fill_heap(process)))


def test_growth_does_not_overwrite_a_foreign_mapping(process):
    start = process.malloc(40) // MIB * MIB + 3 * MIB
    assert process.kernel.mmap(start, MIB, 0, 0, 0) == start
    process.machine.write(start, CONTENT)
    assert not any(start <= block < start + MIB for block in fill_heap(process))
    assert process.machine.read(start, BLOCK_SIZE) == CONTENT


def test_a_cache_is_not_taken_while_only_the_approximate_clock_advances(process):
    """A store by the cache's thread may still be in flight until the exact clock has advanced."""
    kernel, main_thread = process.kernel, process.machine.thread
    kernel.advance_clock(2000)
    kernel.advance_clock(-2000, [CLOCK_UPTIME_RAW_APPROX])
    process.threads.start_thread()
    for block in [process.malloc(40) for _ in range(300)]:
        process.free(block)
    process.machine.thread = main_thread
    assert process.count_live_blocks() > 0

    process.allocate_for(2000, lambda step: kernel.advance_clock(step, [CLOCK_UPTIME_RAW_APPROX]))
    assert process.count_live_blocks() > 0
    process.allocate_for(2000)
    assert process.count_live_blocks() == 0
