//! Moves batches of blocks into and out of slabs.
//!
//! A refill takes blocks from the lowest partial slabs of its class, under their locks. A flush only
//! sets bitmap bits. The thread that sets a slab's last bit returns its units to the page heap.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::arena::{Arena, ArenaKind, SlabOffset};
use crate::bits::iter_set_bits;
use crate::chunk::{CHUNK_SIZE, Chunk, SearchKey, UNIT_SIZE};
use crate::class::{Class, SlabLayout};
use crate::meter::Meter;
use crate::os::{Advice, HeapError, HeapErrorKind, Os};
use crate::page_heap::PageHeap;
use crate::pages::PriorPageState;
use crate::slab::{Bitmap, Slab, Slot};
use crate::time::Time;
use crate::{Block, poison};

/// Larger blocks have little false sharing with their neighbours.
const MAX_STRIPED_SIZE: usize = 256;

/// One of 16 groups of threads. Each has its own counters and its own start offset in a slab, so that
/// the first small blocks of two threads do not share a cache line.
#[derive(Clone, Copy, Default)]
pub struct Stripe(u8);

impl Stripe {
    pub const COUNT: usize = 16;

    pub fn new(thread_index: usize) -> Self {
        Self((thread_index % Self::COUNT) as u8)
    }

    pub fn index(self) -> usize {
        usize::from(self.0) % Self::COUNT
    }

    /// Returns the block index at which a refill starts. It also varies with `class`, so that the hot
    /// blocks of different classes map to different CPU cache sets.
    fn get_start_index(self, class: Class) -> usize {
        let offset = (self.index() * 1024 + class.index() * 320 % 4096) % UNIT_SIZE;
        if class.size() <= MAX_STRIPED_SIZE { class.layout().get_block_index(offset) } else { 0 }
    }
}

/// Blocks in a thread's cache count as served and held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub served_blocks: u64,
    pub held_blocks: u64,
    pub held_bytes: u64,
}

/// Monotonic totals for one stripe.
#[repr(align(128))]
struct Counters {
    allocated_blocks: AtomicU64,
    allocated_bytes: AtomicU64,
    freed_blocks: AtomicU64,
    freed_bytes: AtomicU64,
}

/// The heap, calling thread and timestamp of one slow-path call.
#[derive(Clone, Copy)]
pub struct HeapContext<'a, O> {
    pub heap: &'a Heap<O>,
    /// The source of external bitmaps. None of its own classes needs one.
    pub metadata_heap: &'a Heap<O>,
    pub stripe: Stripe,
    pub meter: &'a Meter,
    pub now: Time,
}

#[repr(C)]
pub struct Heap<O> {
    pub pages: PageHeap<O>,
    /// The total size of the large blocks, the cached one included. [`Usage`] omits them.
    pub large_bytes: AtomicUsize,
    /// Null, or a freed large block. The thread that swaps it out (AcqRel) owns it.
    pub cached_block: AtomicPtr<u8>,
    counters: [Counters; Stripe::COUNT],
}

impl<O: Os> Heap<O> {
    pub const fn new(os: O, kind: ArenaKind) -> Self {
        // SAFETY: they contain only atomic integers and pointers, for which zero is valid.
        let (large_bytes, cached_block, counters) = unsafe { core::mem::zeroed() };
        Self { pages: PageHeap::new(os, kind), large_bytes, cached_block, counters }
    }

    /// Returns the size of all live and cached blocks, large ones included.
    pub fn get_held_bytes(&self) -> usize {
        self.usage().held_bytes as usize + self.large_bytes.load(Relaxed)
    }

    /// Returns an upper bound of the bytes charged to the process, large blocks included.
    pub fn get_committed_bytes(&self) -> usize {
        let PageHeap { arena, footprint, .. } = &self.pages;
        let is_lazy = arena.os.config().advice == Advice::Lazy;
        footprint.dirty.load(Relaxed) + if is_lazy { footprint.advised.load(Relaxed) } else { 0 }
    }

    pub fn get_idle_bytes(&self) -> usize {
        self.get_committed_bytes().saturating_sub(self.get_held_bytes())
    }

    pub fn usage(&self) -> Usage {
        let sum = |counter: fn(&Counters) -> &AtomicU64| -> u64 {
            self.counters.iter().map(|stripe| counter(stripe).load(Relaxed)).sum()
        };
        let served_blocks = sum(|stripe| &stripe.allocated_blocks);
        let allocated_bytes = sum(|stripe| &stripe.allocated_bytes);
        Usage {
            served_blocks,
            held_blocks: served_blocks.saturating_sub(sum(|stripe| &stripe.freed_blocks)),
            held_bytes: allocated_bytes.saturating_sub(sum(|stripe| &stripe.freed_bytes)),
        }
    }

    /// Returns the class of `block`. Aborts if no block starts there, or if its bitmap bit is set.
    pub fn check_free(&self, block: Block) -> Class {
        let (chunk, unit_index, slab_offset) = self.locate_block(block.as_ptr());
        let Some(class) = slab_offset.block_class() else {
            self.abort_invalid_free(block.as_ptr())
        };
        // SAFETY: a slab of `class` starts at `unit_index`; `block` keeps it alive unless freed twice.
        let bitmap = unsafe { Bitmap::from_unit(chunk.unit(unit_index), class.layout()) };
        if bitmap.is_free(class.layout().get_block_index(slab_offset.offset)) {
            self.abort_with_error(HeapErrorKind::DoubleFree, block.as_ptr(), class.size());
        }
        class
    }

    pub fn abort_with_error(&self, kind: HeapErrorKind, block: *mut u8, block_size: usize) -> ! {
        self.pages.arena.os.abort_with_error(HeapError { kind, address: block.addr(), block_size })
    }

    /// Returns the chunk of `block`, its slab's first unit, and its offset in that slab.
    #[inline(always)]
    fn locate_block(&self, block: *mut u8) -> (Chunk, usize, SlabOffset) {
        let arena = &self.pages.arena;
        let Some(slab_offset) = arena.slab_offset_of(block.addr()) else {
            // A chunk is unmapped only when all its blocks are free.
            self.abort_with_error(HeapErrorKind::DoubleFree, block, 0)
        };
        let slab_start = block.addr() - arena.base() - slab_offset.offset;
        // SAFETY: `slab_offset_of` succeeded, so `slab_start` is below the arena's length.
        let chunk = unsafe { arena.chunk(slab_start / CHUNK_SIZE) };
        (chunk, slab_start % CHUNK_SIZE / UNIT_SIZE, slab_offset)
    }

    /// Aborts with `DoubleFree` if a block of the unit's last class started here, else `InvalidFree`.
    #[cold]
    fn abort_invalid_free(&self, block: *mut u8) -> ! {
        let (chunk, unit_index, slab_offset) = self.locate_block(block);
        let class = chunk.unit(unit_index + slab_offset.offset / UNIT_SIZE).last_class();
        let was_large_block = class.get().is_none() && slab_offset.offset == 0;
        let was_block =
            was_large_block || SlabOffset { class, ..slab_offset }.block_class().is_some();
        let kind = if was_block { HeapErrorKind::DoubleFree } else { HeapErrorKind::InvalidFree };
        self.abort_with_error(kind, block, class.get().map_or(0, Class::size))
    }
}

impl<O: Os> HeapContext<'_, O> {
    pub fn to_metadata_heap(self) -> Self {
        Self { heap: self.metadata_heap, ..self }
    }

    /// Fills `out` from its end backwards. Returns the block count, which is 0 only when out of memory,
    /// and whether all the blocks are known to be zeroed.
    pub fn refill(self, class: Class, out: &[Slot]) -> (usize, bool) {
        let (arena, key) = (&self.heap.pages.arena, SearchKey::Partial(class));
        let (mut remaining_count, mut is_zero) = (out.len(), true);
        let mut take_from_slab = |slab: Slab, remaining_count: usize| {
            let (count, prior_state) = self.take_from_slab(&slab, &out[..remaining_count]);
            is_zero &= count == 0 || prior_state == PriorPageState::AllClean;
            remaining_count - count
        };
        'search: for chunk in arena.find_chunks(key, 0) {
            let has_class =
                |&unit_index: &usize| arena.get_unit_class(chunk, unit_index) == class.pack();
            let partial = || iter_set_bits(chunk.partial.load(SeqCst)).filter(has_class);
            for unit_index in partial() {
                if let Ok(Some(slab)) = Slab::lock(chunk, unit_index)
                    && slab.class == class
                {
                    remaining_count = take_from_slab(slab, remaining_count);
                }
                if remaining_count == 0 {
                    break 'search;
                }
            }
            chunk.remove_from_index_unless(key, || partial().next().is_some());
        }
        while (remaining_count == out.len() || remaining_count >= class.layout().capacity())
            && let Some(slab) = self.allocate_slab(class)
        {
            remaining_count = take_from_slab(slab, remaining_count);
        }
        let (count, counters) =
            (out.len() - remaining_count, &self.heap.counters[self.stripe.index()]);
        counters.allocated_blocks.fetch_add(count as u64, Relaxed);
        counters.allocated_bytes.fetch_add((count * class.size()) as u64, Relaxed);
        self.meter.record_allocation(count * class.size());
        (count, is_zero)
    }

    /// Returns one block, and whether it is known to be zeroed.
    pub fn allocate_block(self, class: Class) -> Option<(Block, bool)> {
        let out = [Slot::new(core::ptr::null_mut())];
        let (_, is_zero) = self.refill(class, &out);
        Some((Block::new(out[0].load(Relaxed))?, is_zero))
    }

    /// Sets the bitmap bits of `blocks`, and aborts if one is already set.
    ///
    /// # Safety
    /// Each slot holds a block that had `class` when it was freed, and is not used after this call.
    pub unsafe fn flush(self, class: Class, blocks: &[Slot]) {
        let (heap, layout, base) = (self.heap, class.layout(), self.heap.pages.arena.base());
        if heap.pages.arena.os.config().poison {
            // SAFETY: the blocks have `class.size()` bytes, and stay ours until their bits are set.
            blocks
                .iter()
                .for_each(|slot| unsafe { poison::fill(slot.load(Relaxed), class.size()) });
        }
        // Consecutive blocks in the same bitmap word share one atomic operation. `word_key` is the
        // slab's offset in the arena plus the word's index.
        let (mut word_key, mut bits) = (0, 0);
        for block in blocks.iter().map(|slot| slot.load(Relaxed)) {
            let offset = block.addr() - base;
            // SAFETY: `block` is in the arena, whose length never decreases.
            let slab_offset = unsafe { Arena::<O>::slab_offset_at(base, offset) };
            let index = layout.get_block_index(slab_offset.offset);
            let (block_word_key, block_bit) =
                (offset - slab_offset.offset + index / 64, 1 << (index % 64));
            let is_slab_destroyed = slab_offset.class != class.pack()
                || !layout.divisor.is_block_start(slab_offset.offset);
            if is_slab_destroyed || (block_word_key == word_key) & (bits & block_bit != 0) {
                heap.abort_with_error(HeapErrorKind::DoubleFree, block, class.size());
            }
            if block_word_key != word_key {
                // SAFETY: `bits` are blocks from `blocks`, in the word `word_key`.
                unsafe { self.set_free_bits(class, layout, word_key, bits) };
                (word_key, bits) = (block_word_key, 0);
            }
            bits |= block_bit;
        }
        // SAFETY: `bits` are blocks from `blocks`, in the word `word_key`.
        unsafe { self.set_free_bits(class, layout, word_key, bits) };
        let counters = &heap.counters[self.stripe.index()];
        counters.freed_blocks.fetch_add(blocks.len() as u64, Relaxed);
        counters.freed_bytes.fetch_add((blocks.len() * class.size()) as u64, Relaxed);
        self.meter.record_free(blocks.len() * class.size());
    }

    /// # Safety
    /// `block` had `class` when it was freed, and is not used after this call.
    pub unsafe fn free_block(self, class: Class, block: Block) {
        // SAFETY: `block` has `class`, and is not used again.
        unsafe { self.flush(class, &[Slot::new(block.as_ptr())]) }
    }

    /// Allocates `bytes` of uninitialized, 64-byte-aligned memory from the metadata heap.
    pub fn allocate_metadata(self, bytes: usize) -> Option<NonNull<u8>> {
        Some(self.to_metadata_heap().allocate_block(Class::for_layout(bytes, 64)?)?.0)
    }

    /// # Safety
    /// `metadata` came from [`Self::allocate_metadata`], and is not used after this call.
    pub unsafe fn free_metadata(self, metadata: NonNull<u8>) {
        // SAFETY: `metadata` is a block of the metadata heap, and is not used again.
        unsafe {
            self.to_metadata_heap().free_block(self.metadata_heap.check_free(metadata), metadata)
        }
    }

    /// Destroys `slab` and returns `true` if all its blocks are free; otherwise reindexes it.
    pub fn free_slab_if_empty(self, slab: Slab) -> bool {
        if !slab.bitmap().is_all_free() {
            slab.update_partial_index();
            return false;
        }
        let (run, external_bitmap) = slab.destroy(&self.heap.pages.arena);
        let chunk = run.chunk;
        chunk.mark_for_purge(run.release_units());
        if let Some(metadata) = external_bitmap {
            // SAFETY: it came from `allocate_metadata`, and its slab has just been destroyed.
            unsafe { self.free_metadata(metadata) };
        }
        true
    }

    /// Sets `bits` in the bitmap word `word_key` (see [`Self::flush`]).
    ///
    /// # Safety
    /// The caller owns the blocks of `class` that `bits` stands for, and does not use them again.
    #[inline(always)]
    unsafe fn set_free_bits(self, class: Class, layout: SlabLayout, word_key: usize, bits: u64) {
        if bits == 0 {
            return;
        }
        let (arena, unit_index) = (&self.heap.pages.arena, word_key % CHUNK_SIZE / UNIT_SIZE);
        // SAFETY: the caller's blocks keep the slab alive and mapped until their bits are set.
        let (chunk, bitmap) = unsafe {
            let chunk = arena.chunk(word_key / CHUNK_SIZE);
            (chunk, Bitmap::from_unit(chunk.unit(unit_index), layout))
        };
        let (unit, word_index) = (chunk.unit(unit_index), word_key % UNIT_SIZE);
        unit.record_free(self.now);
        // On x86-64, `fetch_add` is one instruction, whereas `fetch_or` is a compare-exchange loop.
        let old = bitmap.words[word_index].fetch_add(bits, SeqCst);
        if let Some(index) = iter_set_bits(old & bits).next() {
            let block =
                arena.address(word_key - word_index + (word_index * 64 + index) * class.size());
            self.heap.abort_with_error(HeapErrorKind::DoubleFree, block, class.size());
        }
        let is_word_free = old ^ bits == bitmap.get_valid_mask(word_index);
        if is_word_free {
            self.meter.record_vacated(layout.capacity().min(64) * class.size());
        }
        if is_word_free || !unit.is_published.load(SeqCst) {
            self.finish_free(chunk, unit_index, bitmap);
        }
    }

    /// After a free, destroys the slab if it is empty, and otherwise publishes it. Both are harmless if
    /// another thread has already destroyed or replaced the slab.
    #[inline(never)]
    fn finish_free(self, chunk: Chunk, unit_index: usize, bitmap: Bitmap) {
        let is_slab_destroyed = bitmap.is_all_free()
            && Slab::lock(chunk, unit_index)
                .is_ok_and(|slab| slab.is_none_or(|slab| self.free_slab_if_empty(slab)));
        if !is_slab_destroyed {
            chunk.publish_partial_slab(unit_index, || {
                self.heap.pages.arena.get_unit_class(chunk, unit_index).get()
            });
        }
    }

    fn take_from_slab(self, slab: &Slab, out: &[Slot]) -> (usize, PriorPageState) {
        let (mut count, mut prior_state) = (0, None);
        for first in [self.stripe.get_start_index(slab.class), 0] {
            let unfilled = &out[..out.len() - count];
            let taken_count = slab.take(first, unfilled, &self.heap.pages.arena);
            if let [highest, .., lowest] | [highest @ lowest] =
                &unfilled[unfilled.len() - taken_count..]
            {
                let range_state =
                    self.commit_block_pages(slab, lowest.load(Relaxed), highest.load(Relaxed));
                prior_state =
                    Some(if prior_state.is_none() { range_state } else { PriorPageState::Mixed });
            }
            count += taken_count;
            if first == 0 || count == out.len() {
                break;
            }
        }
        slab.update_partial_index();
        if self.heap.pages.arena.os.config().poison {
            self.check_poison(slab.class, &out[out.len() - count..]);
        }
        (count, prior_state.unwrap_or(PriorPageState::Mixed))
    }

    /// Commits the pages of the blocks from `lowest` to `highest`, and records a refault.
    fn commit_block_pages(self, slab: &Slab, lowest: *mut u8, highest: *mut u8) -> PriorPageState {
        let PageHeap { arena, footprint, .. } = &self.heap.pages;
        let offset = |block: *mut u8| (block.addr() - arena.base()) % CHUNK_SIZE;
        let bytes = offset(lowest)..offset(highest) + slab.class.size();
        let prior_state = footprint.commit_pages(arena, slab.chunk, bytes, self.meter);
        if prior_state != PriorPageState::AllDirty && slab.first_unit().was_purged.load(Relaxed) {
            slab.first_unit().record_reuse(self.now);
        }
        prior_state
    }

    #[cold]
    fn check_poison(self, class: Class, blocks: &[Slot]) {
        for block in blocks.iter().map(|slot| slot.load(Relaxed)) {
            // SAFETY: `block` has `class.size()` bytes, and has not been returned to the program yet.
            if !unsafe { poison::is_intact(block, class.size()) } {
                self.heap.abort_with_error(HeapErrorKind::WriteAfterFree, block, class.size());
            }
        }
    }

    fn allocate_slab(self, class: Class) -> Option<Slab> {
        let external_bitmap = match Bitmap::external_bytes(class.layout()) {
            Some(bytes) => Some(self.allocate_metadata(bytes)?),
            None => None,
        };
        let slab = self.create_slab(class, external_bitmap);
        if let (None, Some(metadata)) = (&slab, external_bitmap) {
            // SAFETY: it came from `allocate_metadata`, and no slab references it.
            unsafe { self.free_metadata(metadata) };
        }
        slab
    }

    fn create_slab(self, class: Class, external_bitmap: Option<NonNull<u8>>) -> Option<Slab> {
        let pages = &self.heap.pages;
        let run = pages.allocate_run(class.layout().unit_count())?;
        let (chunk, is_dirty) = (run.chunk, run.dirty_units() != 0);
        run.record_reuse(self.now);
        match Slab::create(run, class, external_bitmap, pages) {
            Ok(slab) => {
                slab.first_unit().record_free(self.now);
                if is_dirty {
                    // The slab may leave some of its dirty pages unused, and those must be purged.
                    chunk.mark_for_purge(1 << slab.unit_index);
                }
                Some(slab)
            }
            // The lock's holder may never resume. Keep `run` during the retry, to get a different one.
            Err(run) => {
                let slab = self.create_slab(class, external_bitmap);
                chunk.mark_for_purge(run.release_units());
                slab
            }
        }
    }
}
