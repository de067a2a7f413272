//! The address range, and the side tables at fixed distances below its base.
//!
//! ```text
//! | regions | unit map | units ...
//!                      ^ base
//! ```
//!
//! Each area is mapped only as far as it is used. Unmapped guard gaps protect the side tables from
//! buffer overflows in blocks.

use core::mem::offset_of;
use core::ops::Range;
use core::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use core::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::bits::{bit_range, iter_set_bits};
use crate::chunk::{CHUNK_SIZE, CHUNKS_PER_REGION, Chunk, ChunkDescriptor, Region, SearchKey};
use crate::chunk::{UNIT_SIZE, UNITS_PER_CHUNK};
use crate::class::{Class, PackedClass};
use crate::os::{Mapping, Os};

const GUARD_GAP: usize = 2 << 20;
const MAX_BYTES: usize = 64 << 30;
const REGION_SIZE: usize = CHUNKS_PER_REGION * CHUNK_SIZE;
const UNIT_MAP_DISTANCE: usize = GUARD_GAP + MAX_BYTES / UNIT_SIZE * size_of::<UnitMapEntry>();
const REGIONS_DISTANCE: usize =
    (UNIT_MAP_DISTANCE + GUARD_GAP + MAX_BYTES / REGION_SIZE * size_of::<Region>())
        .next_multiple_of(GUARD_GAP);
/// The largest supported page size.
const TABLE_GROWTH_BYTES: usize = 64 << 10;
/// Steps that the side tables cover beyond `2 * length`, so that growth rarely needs the lock.
const TABLE_HEADROOM_STEPS: usize = 28;
/// Each mapping takes the kernel's address space lock, so the arena grows by half, up to this much.
const MAX_GROWTH_BYTES: usize = 32 << 20;
/// Ranges tried past `length`, since other threads may have mapped some and not yet published them.
const MAX_MAP_ATTEMPTS: usize = 16;
/// Calls of `grow` that fail without a system call after the OS has failed to extend the range.
const BACKOFF_REQUESTS: u32 = 1024;

/// Bits 14..32: the low bits of the offset of the unit's current or last slab or large block. Bits
/// 5..13: its class, or 0 outside a slab, pre-scaled to a byte offset into the bins. Bits 0..3: flags.
#[derive(Clone, Copy)]
struct UnitMapEntry(u32);

impl UnitMapEntry {
    /// Clear for a hole: an unmapped range, which may contain foreign mappings.
    const MAPPED: u32 = 1;
    /// Forces frees onto the slow path. The fast path includes this bit in the slab's offset, so its
    /// block-start check fails.
    const WATCHED: u32 = 2;
    /// The unit is part of a large block.
    const LARGE: u32 = 4;
    const CLASS_SHIFT: u32 = 5;

    fn new(slab_start: usize, class: PackedClass) -> Self {
        Self(slab_start as u32 | (class.index() as u32) << Self::CLASS_SHIFT | Self::MAPPED)
    }

    /// # Safety
    /// `offset` is in a chunk below the `length` of the arena at `base`.
    #[inline(always)]
    unsafe fn get_atomic(base: usize, offset: usize) -> &'static AtomicU32 {
        let map = with_exposed_provenance::<AtomicU32>(base - UNIT_MAP_DISTANCE);
        // SAFETY: the unit map covers every chunk below `length`, and is never unmapped.
        unsafe { &*map.add(offset / UNIT_SIZE) }
    }

    #[inline(always)]
    fn get_slab_offset(self, offset: usize, flags: u32) -> SlabOffset {
        // SAFETY: the byte is 0, or a class index that `new` stored.
        let class = unsafe { PackedClass::from_byte((self.0 >> Self::CLASS_SHIFT) as u8) };
        let slab_start = self.0 & ((UNIT_SIZE as u32).wrapping_neg() | flags);
        SlabOffset { class, offset: (offset as u32).wrapping_sub(slab_start) as usize }
    }
}

/// The class of the slab that contains an address, and the address's byte offset in that slab.
#[derive(Clone, Copy)]
pub struct SlabOffset {
    pub(crate) class: PackedClass,
    pub(crate) offset: usize,
}

impl SlabOffset {
    /// The slab's class, or `None` if no block starts at this offset.
    #[inline(always)]
    pub fn block_class(self) -> Option<Class> {
        self.class.get().filter(|class| class.layout().divisor.is_block_start(self.offset))
    }
}

/// What an arena stores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ArenaKind {
    Blocks,
    /// The pool's bitmaps, caches and thread entries.
    Metadata,
}

impl ArenaKind {
    /// The smallest growth: 1 MiB of blocks, or 256 KiB of metadata.
    pub const fn step_bytes(self) -> usize {
        if matches!(self, Self::Blocks) { CHUNK_SIZE } else { CHUNK_SIZE / 4 }
    }

    pub const fn max_bytes(self) -> usize {
        if matches!(self, Self::Blocks) { MAX_BYTES } else { 1 << 30 }
    }
}

/// Its lock guards the growth of the side tables, and the creation and remapping of holes.
pub struct GrowthState {
    map_bytes: usize,
    region_bytes: usize,
    /// The offset at which the search for a hole resumes.
    next_hole: usize,
}

#[repr(C, align(64))]
pub struct Arena<O> {
    base: AtomicUsize,
    /// Monotonic; stored (Release) after the side tables cover it. Owning a block implies having seen
    /// that store, so `slab_offset_for_free` loads it Relaxed. All other readers use Acquire.
    length: AtomicUsize,
    pub os: O,
    pub kind: ArenaKind,
    /// The maximum `length` that the side tables cover; stored (Release) after they are mapped.
    table_coverage: AtomicUsize,
    backoff_count: AtomicU32,
    growth: SpinMutex<GrowthState>,
}

impl<O: Os> Arena<O> {
    pub const fn new(os: O, kind: ArenaKind) -> Self {
        let growth = GrowthState { map_bytes: 0, region_bytes: 0, next_hole: 0 };
        // No valid address is near 2^63, so a lookup that races with `open` matches nothing.
        let (base, length) = (AtomicUsize::new(1 << 63), AtomicUsize::new(0));
        let (table_coverage, backoff_count) = (AtomicUsize::new(0), AtomicU32::new(0));
        Self {
            base,
            length,
            os,
            kind,
            table_coverage,
            backoff_count,
            growth: SpinMutex::new(growth),
        }
    }

    /// Maps the first side table and sets the base. Returns `false` if the mapping fails.
    pub fn open(&self, base: usize) -> bool {
        let (Some(mut growth), Some(start)) =
            (self.try_lock_growth(), base.checked_sub(REGIONS_DISTANCE))
        else {
            return false;
        };
        growth.region_bytes = 0;
        let is_open = self.map_side_table(start, &mut growth.region_bytes, 1);
        if is_open {
            self.base.store(base, Relaxed);
        }
        is_open
    }

    #[inline(always)]
    pub fn base(&self) -> usize {
        self.base.load(Relaxed)
    }

    #[inline(always)]
    pub fn address(&self, offset: usize) -> *mut u8 {
        with_exposed_provenance_mut(self.base() + offset)
    }

    pub fn length(&self) -> usize {
        self.length.load(Acquire)
    }

    pub fn chunk_count(&self) -> usize {
        self.length().div_ceil(CHUNK_SIZE)
    }

    pub fn table_bytes(&self) -> usize {
        self.chunk_count()
            * (size_of::<ChunkDescriptor>() + UNITS_PER_CHUNK * size_of::<UnitMapEntry>())
    }

    /// Looks up an arbitrary address. Returns `None` if it is outside the arena or in a hole.
    #[inline(always)]
    pub fn slab_offset_of(&self, address: usize) -> Option<SlabOffset> {
        let (entry, offset) = self.load_entry(address, Acquire)?;
        (entry.0 & UnitMapEntry::MAPPED != 0).then(|| entry.get_slab_offset(offset, 0))
    }

    /// [`Self::slab_offset_of`] for the fast path of `free`. For an address in a hole or in a watched
    /// unit, it returns an offset at which no block starts.
    ///
    /// # Safety
    /// `address` is outside the arena, or in a block that the caller owns.
    #[inline(always)]
    pub unsafe fn slab_offset_for_free(&self, address: usize) -> Option<SlabOffset> {
        let (entry, offset) = self.load_entry(address, Relaxed)?;
        Some(entry.get_slab_offset(offset, UnitMapEntry::WATCHED))
    }

    /// # Safety
    /// `offset` is in a chunk below the `length` of the arena at `base`.
    #[inline(always)]
    pub unsafe fn slab_offset_at(base: usize, offset: usize) -> SlabOffset {
        // SAFETY: `offset` is in a chunk below `length`.
        UnitMapEntry(unsafe { UnitMapEntry::get_atomic(base, offset) }.load(Relaxed))
            .get_slab_offset(offset, 0)
    }

    /// Returns the addresses of the live or cached large block that contains `address`, if any.
    #[inline]
    pub fn find_large_block(&self, address: usize) -> Option<Range<usize>> {
        let (entry, offset) = self.load_entry(address, Acquire)?;
        let start = offset - entry.get_slab_offset(offset, 0).offset;
        (entry.0 & UnitMapEntry::LARGE != 0).then(|| {
            // SAFETY: `start <= offset < length`.
            let first = unsafe { self.chunk(start / CHUNK_SIZE) }.unit(start / UNIT_SIZE);
            self.base() + start
                ..self.base() + start + first.large_block_size().load(Relaxed) as usize
        })
    }

    /// Returns the addresses of the block of any size that contains `address`, if any.
    pub fn find_block(&self, address: usize) -> Option<Range<usize>> {
        let SlabOffset { class, offset } = self.slab_offset_of(address)?;
        let Some(size) = class.get().map(Class::size) else {
            return self.find_large_block(address);
        };
        Some(address - offset % size..address - offset % size + size)
    }

    /// Sets whether freeing the block that contains `address` takes the slow path. Blocks smaller than
    /// a unit share the flag, so it stays set until their slab is destroyed.
    pub fn set_watched(&self, address: usize, is_watched: bool) {
        let Some(block) = self.find_block(address) else { return };
        // SAFETY: `find_block` succeeded, so the block's start is below `length`.
        let entry = unsafe { UnitMapEntry::get_atomic(self.base(), block.start - self.base()) };
        if is_watched {
            entry.fetch_or(UnitMapEntry::WATCHED, Relaxed);
        } else if block.len() >= UNIT_SIZE {
            entry.fetch_and(!UnitMapEntry::WATCHED, Relaxed);
        }
    }

    pub fn is_watched(&self, block: usize) -> bool {
        self.load_entry(block, Acquire)
            .is_some_and(|(entry, _)| entry.0 & UnitMapEntry::WATCHED != 0)
    }

    pub fn is_mapped(&self, offset: usize) -> bool {
        self.slab_offset_of(self.base() + offset).is_some()
    }

    /// Records `class` and `first_unit` in the unit map for `count` units, which the caller owns.
    pub fn assign_units(&self, chunk: Chunk, first_unit: usize, count: usize, class: PackedClass) {
        let entry = UnitMapEntry::new(chunk.offset_of(first_unit), class);
        self.set_entries(chunk, bit_range(first_unit, count), entry);
    }

    /// Records that the `units` of `chunk`, which the caller owns, are part of the large block at offset
    /// `start`, or that they no longer are.
    pub fn assign_large_units(&self, chunk: Chunk, units: u64, start: usize, is_live: bool) {
        let flag = if is_live { UnitMapEntry::LARGE } else { 0 };
        self.set_entries(
            chunk,
            units,
            UnitMapEntry(UnitMapEntry::new(start, PackedClass::NONE).0 | flag),
        );
    }

    /// The result may be stale unless the caller holds the slab's lock or one of its blocks.
    #[inline(always)]
    pub fn get_unit_class(&self, chunk: Chunk, unit_index: usize) -> PackedClass {
        // SAFETY: a `Chunk` exists only below `length`.
        unsafe { Self::slab_offset_at(self.base(), chunk.offset_of(unit_index)) }.class
    }

    /// # Safety
    /// `index < self.chunk_count()`.
    #[inline(always)]
    pub unsafe fn chunk(&self, index: usize) -> Chunk {
        let regions = with_exposed_provenance::<Region>(self.base() - REGIONS_DISTANCE);
        let region = regions.wrapping_add(index / CHUNKS_PER_REGION);
        // SAFETY: side tables below `length` are never unmapped, and are valid when zeroed.
        unsafe {
            let descriptors = (&raw const (*region).chunks).cast::<ChunkDescriptor>();
            let descriptors = &*descriptors.add(index % CHUNKS_PER_REGION);
            Chunk { descriptors, search_index: &(*region).search_index, index }
        }
    }

    /// Iterates over the chunks in `indices`, clamped to [`Self::chunk_count`].
    pub fn chunks(&self, indices: Range<usize>) -> impl Iterator<Item = Chunk> {
        // SAFETY: `chunk_index < chunk_count()`.
        (indices.start..indices.end.min(self.chunk_count()))
            .map(|chunk_index| unsafe { self.chunk(chunk_index) })
    }

    /// Splits a non-empty, unit-aligned range of `offsets` into a mask of units for each chunk.
    pub fn split_by_chunk(&self, offsets: Range<usize>) -> impl Iterator<Item = (Chunk, u64)> {
        self.chunks(offsets.start / CHUNK_SIZE..offsets.end.div_ceil(CHUNK_SIZE)).map(
            move |chunk| {
                let start = offsets.start.max(chunk.offset_of(0));
                let end = offsets.end.min(chunk.offset_of(UNITS_PER_CHUNK));
                (chunk, bit_range(start % CHUNK_SIZE / UNIT_SIZE, (end - start) / UNIT_SIZE))
            },
        )
    }

    /// Returns the lowest chunk at or above `start_index` that is indexed under `key`.
    #[inline]
    pub fn find_chunk(&self, key: SearchKey, mut start_index: usize) -> Option<Chunk> {
        let count = self.chunk_count();
        while start_index < count {
            // SAFETY: `start_index < chunk_count()`.
            let chunk_mask =
                unsafe { self.chunk(start_index) }.search_index.get_chunk_mask(key).load(SeqCst);
            if let Some(distance) =
                iter_set_bits(chunk_mask >> (start_index % CHUNKS_PER_REGION)).next()
            {
                // SAFETY: a chunk enters the index only after `length` covers it.
                return Some(unsafe { self.chunk(start_index + distance) });
            }
            start_index = (start_index + 1).next_multiple_of(CHUNKS_PER_REGION);
        }
        None
    }

    /// Iterates in ascending order over the chunks that are indexed under `key`.
    #[inline]
    pub fn find_chunks(
        &self,
        key: SearchKey,
        mut start_index: usize,
    ) -> impl Iterator<Item = Chunk> {
        core::iter::from_fn(move || {
            self.find_chunk(key, start_index).inspect(|chunk| start_index = chunk.index + 1)
        })
    }

    pub fn is_locked(&self) -> bool {
        self.growth.is_locked()
    }

    pub fn try_lock_growth(&self) -> Option<SpinMutexGuard<'_, GrowthState>> {
        self.growth.try_lock()
    }

    /// # Safety
    /// The process has no other thread.
    pub unsafe fn reset_after_fork(&self) {
        // SAFETY: the holder no longer exists, and `GrowthState` never overstates what is mapped.
        unsafe { self.growth.force_unlock() };
        self.backoff_count.store(0, Relaxed);
    }

    /// Maps at least `min_bytes`, in the lowest hole or else, if `may_extend`, at the end. Returns the
    /// offsets, whose units the caller then owns. Threads may race at the end: `Os::map` succeeds for one.
    pub fn grow(&self, min_bytes: usize, may_extend: bool) -> Option<Range<usize>> {
        if self.backoff_count.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok() {
            return None;
        }
        let (step, growth) = (self.kind.step_bytes(), self.try_lock_growth());
        let (min_bytes, half) = (min_bytes.next_multiple_of(step), self.length() / 2 / step * step);
        let maps_ahead =
            self.kind == ArenaKind::Blocks && half > min_bytes && self.os.may_map_ahead();
        let bytes = if maps_ahead { half.min(MAX_GROWTH_BYTES).max(min_bytes) } else { min_bytes };
        let has_lock = growth.is_some();
        let hole = growth.and_then(|mut growth| {
            if self.table_coverage.load(Relaxed) < self.length() + 2 * bytes + 16 * step {
                self.grow_side_tables(&mut growth, min_bytes);
            }
            self.fill_hole(&mut growth, min_bytes, bytes)
        });
        if hole.is_none() && !may_extend {
            return None;
        }
        // Reloads `length` on each attempt, so that lost races are not mistaken for an OS failure.
        let extend = || {
            let (mut end, mut attempts) = (0, 0..MAX_MAP_ATTEMPTS);
            loop {
                let length = self.length();
                if length > end {
                    (end, attempts) = (length, 0..MAX_MAP_ATTEMPTS);
                }
                let available = self.table_coverage.load(Acquire).saturating_sub(end);
                attempts.next().filter(|_| available >= min_bytes)?;
                if let Some(offsets) = self.map_range(end, min_bytes, bytes.min(available), end > 0)
                {
                    return Some(offsets);
                }
                end += bytes;
            }
        };
        let Some(offsets) = hole.or_else(extend) else {
            if has_lock && self.length() > 0 && min_bytes == step {
                self.backoff_count.store(BACKOFF_REQUESTS, Relaxed);
            }
            return None;
        };
        self.length.fetch_max(offsets.end, Release);
        for (chunk, units) in self.split_by_chunk(offsets.clone()) {
            let entry = UnitMapEntry::new(chunk.offset_of(0), PackedClass::NONE);
            self.set_entries(chunk, units, entry);
        }
        Some(offsets)
    }

    /// Unmaps `chunk`, leaving a hole. Returns `false` if the system call fails.
    ///
    /// # Safety
    /// The caller owns every unit of `chunk`.
    pub unsafe fn unmap(&self, chunk: Chunk, growth: &mut GrowthState) -> bool {
        // Clear the unit map first: the OS may reuse the range for a foreign block immediately.
        self.set_entries(chunk, u64::MAX, UnitMapEntry(0));
        // SAFETY: `grow` mapped the chunk, and no unit of it is in use.
        let is_unmapped = unsafe { self.os.unmap(self.address(chunk.offset_of(0)), CHUNK_SIZE) };
        if is_unmapped {
            growth.next_hole = 0;
            self.backoff_count.store(0, Relaxed);
        } else {
            self.assign_units(chunk, 0, UNITS_PER_CHUNK, PackedClass::NONE);
        }
        is_unmapped
    }

    /// Tries to remap from `min_bytes` to `max_bytes` of the lowest hole that is large enough. A range
    /// that the OS refuses is not tried again until the next `unmap`.
    fn fill_hole(
        &self,
        growth: &mut GrowthState,
        min_bytes: usize,
        max_bytes: usize,
    ) -> Option<Range<usize>> {
        let (step, length) = (self.kind.step_bytes(), self.length());
        let iter_steps = |start: usize| (start..length).step_by(step);
        let get_hole_size = |start| {
            iter_steps(start)
                .take(max_bytes / step)
                .take_while(|&offset| !self.is_mapped(offset))
                .count()
                * step
        };
        growth.next_hole =
            iter_steps(growth.next_hole).find(|&offset| !self.is_mapped(offset)).unwrap_or(length);
        let start =
            iter_steps(growth.next_hole).find(|&offset| get_hole_size(offset) >= min_bytes)?;
        if start == growth.next_hole {
            growth.next_hole += step;
        }
        self.map_range(
            start,
            min_bytes,
            get_hole_size(start),
            start > 0 && self.is_mapped(start - 1),
        )
    }

    /// Maps `max_bytes` as a separate mapping if that is more than needed, or else `min_bytes`.
    fn map_range(
        &self,
        start: usize,
        min_bytes: usize,
        max_bytes: usize,
        extends: bool,
    ) -> Option<Range<usize>> {
        let map = |bytes, extends| {
            let mapping = Mapping { extends, holds_blocks: self.kind == ArenaKind::Blocks };
            self.os.map(self.address(start), bytes, mapping).then_some(start..start + bytes)
        };
        (max_bytes > min_bytes)
            .then(|| map(max_bytes, false))
            .flatten()
            .or_else(|| map(min_bytes, extends))
    }

    fn grow_side_tables(&self, growth: &mut GrowthState, min_bytes: usize) {
        let headroom = (TABLE_HEADROOM_STEPS * self.kind.step_bytes()).max(min_bytes);
        let (base, target_length) =
            (self.base(), (2 * self.length() + headroom).min(self.kind.max_bytes()));
        let last_chunk = (target_length - 1) / CHUNK_SIZE;
        let map_bytes = (last_chunk + 1) * UNITS_PER_CHUNK * size_of::<UnitMapEntry>();
        let region_bytes = last_chunk / CHUNKS_PER_REGION * size_of::<Region>()
            + offset_of!(Region, chunks)
            + (last_chunk % CHUNKS_PER_REGION + 1) * size_of::<ChunkDescriptor>();
        if growth.region_bytes > 0
            && self.map_side_table(base - UNIT_MAP_DISTANCE, &mut growth.map_bytes, map_bytes)
            && self.map_side_table(base - REGIONS_DISTANCE, &mut growth.region_bytes, region_bytes)
        {
            self.table_coverage.fetch_max(target_length, Release);
        }
    }

    /// Extends the side table at `start` until `*mapped_bytes >= bytes`.
    fn map_side_table(&self, start: usize, mapped_bytes: &mut usize, bytes: usize) -> bool {
        let added_bytes = bytes.next_multiple_of(TABLE_GROWTH_BYTES).saturating_sub(*mapped_bytes);
        let mapping = Mapping { extends: *mapped_bytes > 0, holds_blocks: false };
        let address = with_exposed_provenance_mut(start + *mapped_bytes);
        let is_mapped = added_bytes == 0 || self.os.map(address, added_bytes, mapping);
        *mapped_bytes += if is_mapped { added_bytes } else { 0 };
        is_mapped
    }

    fn set_entries(&self, chunk: Chunk, units: u64, entry: UnitMapEntry) {
        for unit_index in iter_set_bits(units) {
            // SAFETY: a `Chunk` exists only below `length`.
            unsafe { UnitMapEntry::get_atomic(self.base(), chunk.offset_of(unit_index)) }
                .store(entry.0, Relaxed);
        }
    }

    /// Returns the entry and arena offset of `address`, if below `length` (loaded with `ordering`).
    #[inline(always)]
    fn load_entry(&self, address: usize, ordering: Ordering) -> Option<(UnitMapEntry, usize)> {
        let (length, base) = (self.length.load(ordering), self.base());
        let offset = address.wrapping_sub(base);
        // SAFETY: `load` is called only if `offset < length`.
        let load = || unsafe { UnitMapEntry::get_atomic(base, offset) }.load(Relaxed);
        (offset < length).then(|| (UnitMapEntry(load()), offset))
    }
}
