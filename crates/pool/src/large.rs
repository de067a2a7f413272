//! Large blocks: runs of whole units, in any number of chunks, with no slab and no size class.
//!
//! The most recently freed one is kept whole, so that a temporary buffer is reused in constant time.

use core::ops::Range;
use core::ptr::{null_mut, with_exposed_provenance_mut};
use core::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::Block;
use crate::bits::iter_set_bits;
use crate::chunk::{CHUNK_SIZE, UNIT_SIZE};
use crate::class::PackedClass;
use crate::heap::{Heap, HeapContext};
use crate::os::{HeapErrorKind, Os};
use crate::page_heap::{OwnedUnits, PageHeap};
use crate::pages::GRANULE_SIZE;

impl<O: Os> Heap<O> {
    /// Replaces the cached block with `block`, and returns the old one, which the caller then owns.
    #[inline(always)]
    pub fn swap_cached_block(&self, block: Option<Block>) -> Option<Range<usize>> {
        if block.is_none() && self.cached_block.load(Relaxed).is_null() {
            return None;
        }
        let old = self.cached_block.swap(block.map_or(null_mut(), Block::as_ptr), AcqRel);
        if block.is_some_and(|block| block.as_ptr() == old) {
            self.abort_with_error(HeapErrorKind::DoubleFree, old, 0);
        }
        self.pages.arena.find_large_block(old.addr())
    }
}

impl<O: Os> HeapContext<'_, O> {
    /// Allocates from the page heap. `size` is a multiple of `UNIT_SIZE`, and `alignment` a power of two.
    pub fn allocate_large(self, size: usize, alignment: usize, zeroed: bool) -> Option<Block> {
        let (pages, padding) = (&self.heap.pages, alignment.saturating_sub(UNIT_SIZE));
        let (padded_start, base) = (pages.allocate_range(size + padding)?, pages.arena.base());
        let start = (base + padded_start).next_multiple_of(alignment) - base;
        pages.release_range(padded_start..start);
        pages.release_range(start + size..padded_start + size + padding);
        self.add_units(start, start..start + size, zeroed);
        to_block(base + start)
    }

    /// Changes the size of `block`, which the caller owns, to a non-zero multiple of `UNIT_SIZE`.
    /// Returns `false` if the units after it are not free.
    pub fn resize_large(self, block: Range<usize>, size: usize) -> bool {
        let start = block.start - self.heap.pages.arena.base();
        let (old_end, new_end) = (start + block.len(), start + size);
        if new_end < old_end {
            self.set_block_size(start, size);
            self.remove_units(start, new_end..old_end);
            self.meter.record_free(old_end - new_end);
        } else if new_end > old_end {
            self.flush_cached_block();
            if !self.heap.pages.allocate_range_at(old_end..new_end) {
                return false;
            }
            self.add_units(start, old_end..new_end, false);
        }
        true
    }

    /// Returns `block`, which the caller owns, to the page heap.
    pub fn free_large(self, block: Range<usize>) {
        let start = block.start - self.heap.pages.arena.base();
        self.remove_units(start, start..start + block.len());
    }

    pub fn flush_cached_block(self) {
        self.heap.swap_cached_block(None).into_iter().for_each(|block| self.free_large(block));
    }

    /// Appends `offsets`, which the caller owns, to the block at offset `start`.
    fn add_units(self, start: usize, offsets: Range<usize>, zeroed: bool) {
        let PageHeap { arena, footprint, .. } = &self.heap.pages;
        self.set_block_size(start, offsets.end - start);
        self.heap.large_bytes.fetch_add(offsets.len(), Relaxed);
        self.meter.record_allocation(offsets.len());
        for (chunk, units) in arena.split_by_chunk(offsets) {
            let owned = OwnedUnits { chunk, units };
            let dirty_units = if zeroed { owned.dirty_units() } else { 0 };
            owned.record_reuse(self.now);
            footprint.set_class(arena.os.config().advice, chunk, units, PackedClass::NONE);
            let first_byte = units.trailing_zeros() as usize * UNIT_SIZE;
            let end_byte = CHUNK_SIZE - units.leading_zeros() as usize * UNIT_SIZE;
            footprint.commit_pages(arena, chunk, first_byte..end_byte, self.meter);
            for unit_index in iter_set_bits(dirty_units) {
                // SAFETY: the caller owns the unit, which is mapped and committed.
                unsafe { zero_pages(arena.address(chunk.offset_of(unit_index)), UNIT_SIZE) };
            }
            arena.assign_large_units(chunk, units, start, true);
        }
    }

    /// Returns `offsets`, which end the block at offset `start`, to the page heap.
    fn remove_units(self, start: usize, offsets: Range<usize>) {
        let pages = &self.heap.pages;
        for (chunk, units) in pages.arena.split_by_chunk(offsets.clone()) {
            pages.arena.assign_large_units(chunk, units, start, false);
            iter_set_bits(units)
                .for_each(|unit_index| chunk.unit(unit_index).record_free(self.now));
        }
        self.heap.large_bytes.fetch_sub(offsets.len(), Relaxed);
        pages.release_range(offsets);
    }

    fn set_block_size(self, start: usize, size: usize) {
        // SAFETY: the caller owns the unit at `start`, so it is below the arena's length.
        let chunk = unsafe { self.heap.pages.arena.chunk(start / CHUNK_SIZE) };
        chunk.unit(start / UNIT_SIZE).large_block_size().store(size as u64, Relaxed);
    }
}

#[inline(always)]
pub fn to_block(address: usize) -> Option<Block> {
    Block::new(with_exposed_provenance_mut(address))
}

/// Zeroes `size` bytes, and writes only to the 4 KiB pieces that are not zero yet. Reading a page that
/// was never written takes no memory on Linux, so a sparse block stays sparse.
///
/// # Safety
/// The caller owns the bytes. `start` and `size` are multiples of 16.
pub unsafe fn zero_pages(start: *mut u8, size: usize) {
    // SAFETY: the caller owns the range, which is aligned, and mapped memory is initialized.
    let words = unsafe { core::slice::from_raw_parts_mut(start.cast::<u64>(), size / 8) };
    for page in words.chunks_mut(GRANULE_SIZE / 8) {
        if page.chunks(32).any(|words| words.iter().fold(0, |bits, word| bits | word) != 0) {
            page.fill(0);
        }
    }
}
