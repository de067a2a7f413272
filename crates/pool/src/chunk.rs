//! The descriptors of a chunk (64 units), and the index for searching chunks.
//!
//! A unit has one owner at a time: the page heap, while its bit in [`ChunkDescriptor::free`] is set;
//! the thread that cleared that bit; its slab, through the slab's lock; or the holder of its large block.
//!
//! The other unit masks and the index are hints that may have false positives. A writer makes the
//! condition true and then sets the bit; a thread that clears a bit then rechecks the condition. All
//! four steps are SeqCst, so there are no false negatives.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use spin::mutex::SpinMutex;

use crate::bits::iter_set_bits;
pub use crate::class::UNIT_SIZE;
use crate::class::{Class, MAX_UNITS_PER_SLAB, PackedClass};
use crate::time::{SharedTime, Time};

pub const UNITS_PER_CHUNK: usize = 64;
pub const CHUNK_SIZE: usize = UNITS_PER_CHUNK * UNIT_SIZE;
pub const CHUNKS_PER_REGION: usize = 64;
pub const INLINE_WORDS: usize = 6;
/// A freed block keeps its contents for at least 1 s; the rest allows for clock lag.
pub const PURGE_DELAY_MS: u32 = 1030;
/// Memory reused after a pause of up to this time is exempt from aging for this long.
pub const REUSE_WINDOW_MS: u32 = 6500;

/// A unit's descriptor, zero-initialized. Slab fields are valid only in a slab's first unit.
#[repr(C, align(64))]
pub struct Unit {
    /// The slab's bitmap (set = free), or in word 0 the address of a larger external one. A block's
    /// owner may set its bit; clearing bits requires the slab's lock.
    pub bitmap: [AtomicU64; INLINE_WORDS],
    /// Stored before the freed block's bit is set.
    pub last_free_time: SharedTime,
    /// When its idle pages were last allocated.
    pub last_reuse_time: SharedTime,
    /// Whether it was reused after a pause, and has been in regular use since.
    is_periodic: AtomicBool,
    /// How often in a row it has been reused without a pause, since a purge.
    quick_reuse_count: AtomicU8,
    /// The slab's lock, and its class; `NONE` if no slab starts here.
    pub slab: SpinMutex<PackedClass>,
    /// A [`PageStates`](crate::pages::PageStates). Only the unit's owner accesses it.
    pub pages: AtomicU8,
    /// Set when a dirty page is discarded or advised; cleared by `record_reuse`.
    pub was_purged: AtomicBool,
    /// Set once a free has indexed the slab and marked it for purging, so later frees skip both. A
    /// thread that undoes either then clears this flag, and then rechecks the condition.
    pub is_published: AtomicBool,
    last_class: AtomicU8,
}

const _: () = {
    assert!(size_of::<Unit>() == 64);
    // SAFETY: the mutex is a `bool` and a `u8`, with no padding.
    let unlocked: u16 = unsafe { core::mem::transmute(SpinMutex::<_>::new(PackedClass::NONE)) };
    assert!(unlocked == 0, "a zeroed descriptor must be unlocked");
};

impl Unit {
    /// Sets `last_free_time` to `now`, unless a concurrent free has stored a later time.
    #[inline(always)]
    pub fn record_free(&self, now: Time) {
        if self.last_free_time.get().since(now) as u32 > REUSE_WINDOW_MS {
            self.last_free_time.set(now);
        }
    }

    pub fn is_periodically_reused(&self, now: Time) -> bool {
        self.is_periodic.load(Relaxed) && now.is_within(REUSE_WINDOW_MS, self.last_reuse_time.get())
    }

    /// Returns 0 unless the last reuse was recent. Otherwise the memory is probably reused in every frame.
    pub fn get_quick_reuse_count(&self, now: Time) -> u8 {
        let is_recent = now.is_within(PURGE_DELAY_MS, self.last_reuse_time.get());
        if is_recent { self.quick_reuse_count.load(Relaxed) } else { 0 }
    }

    /// Called by the unit's owner when its idle pages are allocated again.
    pub fn record_reuse(&self, now: Time) {
        let idle_ms = now.since(self.last_free_time.get()).max(0) as u32;
        let is_periodic = (PURGE_DELAY_MS / 2..REUSE_WINDOW_MS).contains(&idle_ms)
            || self.is_periodically_reused(now);
        let count = self.get_quick_reuse_count(now);
        let is_quick = idle_ms < PURGE_DELAY_MS / 2 && (count > 0 || self.was_purged.load(Relaxed));
        self.was_purged.store(false, Relaxed);
        self.is_periodic.store(is_periodic, Relaxed);
        self.quick_reuse_count.store(if is_quick { count.saturating_add(1) } else { 0 }, Relaxed);
        self.last_reuse_time.set(now);
    }

    pub fn copy_history(&self, source: &Self) {
        self.last_free_time.set(source.last_free_time.get());
        self.last_reuse_time.set(source.last_reuse_time.get());
        self.is_periodic.store(source.is_periodic.load(Relaxed), Relaxed);
        self.quick_reuse_count.store(source.quick_reuse_count.load(Relaxed), Relaxed);
    }

    /// The class of the unit's current or most recent slab; `NONE` if a large block has had it since.
    pub fn last_class(&self) -> PackedClass {
        // SAFETY: the byte is 0, or a class index that `set_last_class` stored.
        unsafe { PackedClass::from_byte(self.last_class.load(Relaxed)) }
    }

    pub fn set_last_class(&self, class: PackedClass) {
        self.last_class.store(class.index() as u8, Relaxed);
    }

    /// In bytes. Valid only in the first unit of a large block, which has no bitmap.
    #[inline(always)]
    pub fn large_block_size(&self) -> &AtomicU64 {
        &self.bitmap[0]
    }
}

/// The two purge passes. Each has its own mask of units that it has yet to process.
#[derive(Clone, Copy)]
pub enum PurgePass {
    /// Releases pages that the purge policy finds due.
    Release,
    /// Calls `Os::advise_free` on idle pages while the heap shrinks.
    Advise,
}

/// Each `AtomicU64` is a mask with one bit per unit.
#[repr(C)]
pub struct ChunkDescriptor {
    pub free: AtomicU64,
    /// Free units that may have resident pages. Other units' bits are meaningless.
    pub dirty: AtomicU64,
    /// The first units of slabs that have a free block.
    pub partial: AtomicU64,
    purge_masks: [AtomicU64; 2],
    pub units: [Unit; UNITS_PER_CHUNK],
}

/// A property by which chunks are indexed.
#[derive(Clone, Copy)]
pub enum SearchKey {
    /// A run of this many free units.
    FreeRun(usize),
    /// A run of this many free units that are all dirty.
    DirtyRun(usize),
    Marked(PurgePass),
    /// A slab of this class with a free block.
    Partial(Class),
}

/// For each [`SearchKey`], a mask of the region's chunks that may match it.
pub struct SearchIndex([AtomicU64; 2 + 2 * MAX_UNITS_PER_SLAB + Class::COUNT]);

impl SearchIndex {
    #[inline(always)]
    pub fn get_chunk_mask(&self, key: SearchKey) -> &AtomicU64 {
        &self.0[match key {
            SearchKey::Marked(pass) => pass as usize,
            SearchKey::FreeRun(units) => 1 + units,
            SearchKey::DirtyRun(units) => 1 + MAX_UNITS_PER_SLAB + units,
            SearchKey::Partial(class) => 2 + 2 * MAX_UNITS_PER_SLAB + class.index(),
        }]
    }
}

/// The side tables for 64 MiB. Only the descriptors of chunks below the arena's length are mapped.
#[repr(C)]
pub struct Region {
    pub search_index: SearchIndex,
    pub chunks: [ChunkDescriptor; CHUNKS_PER_REGION],
}

/// A handle to a chunk whose side tables are mapped.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub descriptors: &'static ChunkDescriptor,
    pub search_index: &'static SearchIndex,
    /// Its offset in the arena, divided by `CHUNK_SIZE`.
    pub index: usize,
}

impl core::ops::Deref for Chunk {
    type Target = ChunkDescriptor;

    #[inline(always)]
    fn deref(&self) -> &ChunkDescriptor {
        self.descriptors
    }
}

impl Chunk {
    #[inline(always)]
    pub fn unit(self, unit_index: usize) -> &'static Unit {
        &self.descriptors.units[unit_index % UNITS_PER_CHUNK]
    }

    /// Returns the byte offset of a unit from the arena's base.
    #[inline(always)]
    pub fn offset_of(self, unit_index: usize) -> usize {
        self.index * CHUNK_SIZE + unit_index * UNIT_SIZE
    }

    #[inline(always)]
    pub fn insert_into_index(self, key: SearchKey) {
        set_bits(self.search_index.get_chunk_mask(key), 1 << (self.index % CHUNKS_PER_REGION));
    }

    /// Removes the chunk from the index for `key`, then reinserts it if `has_key()` is true.
    pub fn remove_from_index_unless(self, key: SearchKey, has_key: impl FnOnce() -> bool) {
        self.search_index
            .get_chunk_mask(key)
            .fetch_and(!(1 << (self.index % CHUNKS_PER_REGION)), SeqCst);
        if has_key() {
            self.insert_into_index(key);
        }
    }

    /// Makes the slab at `unit_index` visible to refills.
    #[inline(always)]
    pub fn insert_partial_slab(self, unit_index: usize, class: Class) {
        if set_bits(&self.partial, 1 << unit_index) {
            self.insert_into_index(SearchKey::Partial(class));
        }
    }

    /// Makes a slab visible to refills and purges after a free. `class` is evaluated after the flag is
    /// set, because another slab may have replaced this one.
    pub fn publish_partial_slab(self, unit_index: usize, class: impl FnOnce() -> Option<Class>) {
        let is_published = &self.unit(unit_index).is_published;
        if !is_published.load(SeqCst) {
            is_published.store(true, SeqCst);
            class().into_iter().for_each(|class| self.insert_partial_slab(unit_index, class));
            self.mark_for_purge(1 << unit_index);
        }
    }

    /// Clears `units` in `mask`, which is one of this chunk's, and their `is_published` flags.
    pub fn clear_unit_bits(self, mask: &AtomicU64, units: u64) {
        if mask.load(SeqCst) & units != 0 {
            mask.fetch_and(!units, SeqCst);
        }
        for flag in iter_set_bits(units).map(|unit_index| &self.unit(unit_index).is_published) {
            if flag.load(SeqCst) {
                flag.store(false, SeqCst);
            }
        }
    }

    pub fn purge_mask(self, pass: PurgePass) -> &'static AtomicU64 {
        &self.descriptors.purge_masks[pass as usize]
    }

    #[inline(always)]
    pub fn mark_for_pass(self, pass: PurgePass, units: u64) {
        if set_bits(self.purge_mask(pass), units) {
            self.insert_into_index(SearchKey::Marked(pass));
        }
    }

    /// Marks `units` for both passes, as they may have idle pages.
    #[inline(always)]
    pub fn mark_for_purge(self, units: u64) {
        self.mark_for_pass(PurgePass::Release, units);
        self.mark_for_pass(PurgePass::Advise, units);
    }
}

/// Returns whether any of `bits` was clear. Most calls only load, which keeps the cache line shared.
#[inline(always)]
fn set_bits(mask: &AtomicU64, bits: u64) -> bool {
    let is_missing = bits & !mask.load(SeqCst) != 0;
    if is_missing {
        mask.fetch_or(bits, SeqCst);
    }
    is_missing
}
