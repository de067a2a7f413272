//! Allocates runs of units: within a chunk for slabs, and across chunks for large blocks.
//!
//! A request takes the lowest dirty run, or else the lowest free run. So resident memory is reused
//! before new pages are faulted in, and the high end of the arena empties first.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::arena::{Arena, ArenaKind};
use crate::bits::{bit_range, find_run_starts, iter_set_bits};
use crate::chunk::{CHUNK_SIZE, Chunk, SearchKey, UNIT_SIZE, UNITS_PER_CHUNK};
use crate::class::MAX_UNITS_PER_SLAB;
use crate::os::{HUGE_PAGE_SIZE, Os};
use crate::pages::{Footprint, PageStates};
use crate::time::Time;

/// The number of leading chunks that `shrink` never unmaps.
const MIN_MAPPED_CHUNKS: usize = 2;

/// A mask of units in one chunk, which a thread has removed from the page heap and owns.
#[must_use]
pub struct OwnedUnits {
    pub chunk: Chunk,
    pub units: u64,
}

impl OwnedUnits {
    /// Takes every free unit of a chunk.
    pub fn take_all_free(chunk: Chunk) -> Self {
        Self { chunk, units: chunk.free.swap(0, SeqCst) }
    }

    /// Takes `units` of `chunk`, if all of them are free.
    fn take(chunk: Chunk, units: u64) -> Option<Self> {
        let take = |free| (free & units == units).then_some(free & !units);
        chunk.free.try_update(SeqCst, SeqCst, take).ok().map(|_| Self { chunk, units })
    }

    pub fn record_reuse(&self, now: Time) {
        iter_set_bits(self.units)
            .for_each(|unit_index| self.chunk.unit(unit_index).record_reuse(now));
    }

    /// Returns the mask of owned units that have a dirty or advised page.
    pub fn dirty_units(&self) -> u64 {
        let is_dirty = |&unit_index: &usize| {
            !PageStates::from_unit(self.chunk.unit(unit_index)).is_all_clean()
        };
        iter_set_bits(self.units)
            .filter(is_dirty)
            .fold(0, |dirty, unit_index| dirty | 1 << unit_index)
    }

    /// Returns the units to the page heap. The result is the mask of the dirty ones.
    pub fn release_units(self) -> u64 {
        let (Self { chunk, units }, dirty) = (&self, self.dirty_units());
        if chunk.dirty.load(SeqCst) & units != dirty {
            chunk.dirty.update(SeqCst, SeqCst, |old| old & !units | dirty);
        }
        let free = chunk.free.fetch_or(*units, SeqCst) | units;
        let index_runs = |mut starts: u64, key: fn(usize) -> SearchKey| {
            for length in 1..=MAX_UNITS_PER_SLAB {
                if starts == 0 {
                    break;
                }
                chunk.insert_into_index(key(length));
                starts &= starts >> 1;
            }
        };
        index_runs(free, SearchKey::FreeRun);
        index_runs(free & chunk.dirty.load(SeqCst), SearchKey::DirtyRun);
        dirty
    }
}

/// Which free units a search accepts.
#[derive(Clone, Copy)]
enum UnitFilter {
    Dirty,
    Free,
}

impl UnitFilter {
    fn get_units(self, chunk: Chunk) -> u64 {
        chunk.free.load(SeqCst)
            & if let Self::Dirty = self { chunk.dirty.load(SeqCst) } else { u64::MAX }
    }

    fn get_key(self, length: usize) -> SearchKey {
        if let Self::Dirty = self {
            SearchKey::DirtyRun(length)
        } else {
            SearchKey::FreeRun(length)
        }
    }
}

#[repr(C)]
pub struct PageHeap<O> {
    pub arena: Arena<O>,
    pub footprint: Footprint,
    /// Requests that failed while another thread held the arena's growth lock.
    pub contended_count: AtomicU64,
}

impl<O: Os> PageHeap<O> {
    pub const fn new(os: O, kind: ArenaKind) -> Self {
        let (arena, footprint) = (Arena::new(os, kind), Footprint::new());
        Self { arena, footprint, contended_count: AtomicU64::new(0) }
    }

    /// Maps the first step at start-up, because an area's first mapping needs system calls that a
    /// sandbox may forbid later. On failure, the first allocation retries.
    pub fn map_initial_range(&self) {
        self.map_ahead_of(0);
    }

    /// Allocates `length` contiguous units in one segment, growing the arena if necessary.
    pub fn allocate_run(&self, length: usize) -> Option<OwnedUnits> {
        let owned = self.take_or_grow(UNIT_SIZE, |filter| self.take_run(length, filter))?;
        let end = UNITS_PER_CHUNK - owned.units.leading_zeros() as usize;
        self.map_ahead_of(owned.chunk.offset_of(end));
        Some(owned)
    }

    /// Allocates `bytes` of contiguous units in any chunks, and returns the offset of the first.
    pub fn allocate_range(&self, bytes: usize) -> Option<usize> {
        let start = self.take_or_grow(bytes, |filter| {
            // An attempt fails only if another thread has taken a unit since the search.
            core::iter::from_fn(|| self.find_range(bytes, filter))
                .find(|&start| self.take_range(start..start + bytes))
        })?;
        self.map_ahead_of(start + bytes);
        Some(start)
    }

    /// Allocates exactly `offsets`, if they are free or past the end of the arena.
    pub fn allocate_range_at(&self, offsets: Range<usize>) -> bool {
        let get_free_end = || self.find_free_end(offsets.clone(), UnitFilter::Free);
        let free_end = get_free_end();
        if free_end < offsets.end && free_end == self.arena.length() {
            self.grow(offsets.end - free_end, true);
        }
        let is_taken = get_free_end() >= offsets.end && self.take_range(offsets.clone());
        if is_taken {
            self.map_ahead_of(offsets.end);
        }
        is_taken
    }

    /// Returns `offsets`, which the caller owns, to the page heap.
    pub fn release_range(&self, offsets: Range<usize>) {
        if !offsets.is_empty() {
            for (chunk, units) in self.arena.split_by_chunk(offsets) {
                chunk.mark_for_purge(OwnedUnits { chunk, units }.release_units());
            }
        }
    }

    /// Unmaps the chunks that are free and pass `filter`. The first one after a
    /// used chunk stays, to absorb buffer overflows. Returns whether it unmapped any.
    pub fn shrink(&self, filter: impl Fn(Chunk) -> bool) -> bool {
        let Some(mut growth) = self.arena.try_lock_growth() else { return false };
        let mut has_shrunk = false;
        let chunks = |start| self.arena.chunks(start..usize::MAX);
        for (previous, chunk) in chunks(MIN_MAPPED_CHUNKS - 1).zip(chunks(MIN_MAPPED_CHUNKS)) {
            let is_overrun_guard = previous.free.load(SeqCst) != u64::MAX
                && self.arena.is_mapped(previous.offset_of(0));
            let is_candidate =
                !is_overrun_guard && chunk.free.load(SeqCst) == u64::MAX && filter(chunk);
            let Some(owned) = is_candidate.then(|| OwnedUnits::take(chunk, u64::MAX)).flatten()
            else {
                continue;
            };
            // SAFETY: `owned` is every unit of `chunk`, and is released only if unmapping fails.
            if unsafe { self.arena.unmap(chunk, &mut growth) } {
                self.footprint.record_unmap(&self.arena, chunk);
                has_shrunk = true;
            } else {
                chunk.mark_for_purge(owned.release_units());
            }
        }
        has_shrunk
    }

    /// Calls `take` for dirty units and then for any, and grows by `min_bytes` until it succeeds.
    fn take_or_grow<T>(
        &self,
        min_bytes: usize,
        take: impl Fn(UnitFilter) -> Option<T>,
    ) -> Option<T> {
        loop {
            if let Some(taken) = [UnitFilter::Dirty, UnitFilter::Free].into_iter().find_map(&take) {
                return Some(taken);
            }
            if !self.grow(min_bytes, true) {
                self.contended_count.fetch_add(self.arena.is_locked().into(), Relaxed);
                return None;
            }
        }
    }

    fn take_run(&self, length: usize, filter: UnitFilter) -> Option<OwnedUnits> {
        let key = filter.get_key(length);
        self.arena.find_chunks(key, 0).find_map(|chunk| {
            let find_start =
                || iter_set_bits(self.find_allowed_starts(filter.get_units(chunk), length)).next();
            let take = |start| OwnedUnits::take(chunk, bit_range(start, length));
            let owned = core::iter::from_fn(find_start).find_map(take);
            if owned.is_none() {
                chunk.remove_from_index_unless(key, || find_start().is_some());
            }
            owned
        })
    }

    /// Returns the lowest offset at which `bytes` of units pass `filter`.
    fn find_range(&self, bytes: usize, filter: UnitFilter) -> Option<usize> {
        // At least half of the range, or a whole chunk of it, lies in one chunk.
        let length = bytes / UNIT_SIZE;
        let key_length = length.div_ceil(2).min(MAX_UNITS_PER_SLAB);
        let (key, mut searched_end) = (filter.get_key(key_length), 0);
        let find_tail = |chunk: Chunk| {
            chunk.offset_of(UNITS_PER_CHUNK - filter.get_units(chunk).leading_ones() as usize)
        };
        self.arena.find_chunks(key, 0).find_map(|chunk| {
            let find_starts = |length| find_run_starts(filter.get_units(chunk), length);
            if find_starts(key_length) == 0 {
                chunk.remove_from_index_unless(key, || find_starts(key_length) != 0);
                return None;
            }
            let previous = self.arena.chunks(chunk.index.saturating_sub(1)..chunk.index).next();
            let inner = iter_set_bits(find_starts(length.min(UNITS_PER_CHUNK))).next();
            let starts = [
                previous.map(find_tail),
                inner.map(|index| chunk.offset_of(index)),
                Some(find_tail(chunk)),
            ];
            starts.into_iter().flatten().find(|&start| {
                start >= searched_end && {
                    searched_end = self.find_free_end(start..start + bytes, filter);
                    searched_end >= start + bytes
                }
            })
        })
    }

    /// Returns the first of `offsets` whose unit fails `filter` or is past the arena's end, if any, and
    /// otherwise `offsets.end`.
    fn find_free_end(&self, offsets: Range<usize>, filter: UnitFilter) -> usize {
        let mut pieces = self.arena.split_by_chunk(offsets.clone());
        let end = offsets.end.min(self.arena.length());
        pieces
            .find_map(|(chunk, units)| {
                Some(chunk.offset_of(iter_set_bits(units & !filter.get_units(chunk)).next()?))
            })
            .unwrap_or(end)
    }

    /// Takes all of `offsets`, which are below the arena's length, one chunk at a time, or none of them.
    fn take_range(&self, offsets: Range<usize>) -> bool {
        let mut pieces = self.arena.split_by_chunk(offsets.clone());
        let failed = pieces.find(|&(chunk, units)| OwnedUnits::take(chunk, units).is_none());
        failed.inspect(|(chunk, _)| self.release_range(offsets.start..chunk.offset_of(0))).is_none()
    }

    /// Returns the mask of indices where a run of `length` starts in `units` and stays in one segment.
    fn find_allowed_starts(&self, units: u64, length: usize) -> u64 {
        let units_per_segment = self.arena.os.config().segment_size / UNIT_SIZE;
        let mut allowed = bit_range(0, units_per_segment + 1 - length);
        let mut mask_width = units_per_segment;
        while mask_width < UNITS_PER_CHUNK {
            allowed |= allowed << mask_width;
            mask_width *= 2;
        }
        find_run_starts(units, length) & allowed
    }

    /// Keeps a margin mapped beyond `offset`. It absorbs an overflow of the last block, and keeps the
    /// program's `mprotect` and `mlock` calls away from the end of the mapping that is extended.
    fn map_ahead_of(&self, offset: usize) {
        let is_huge = self.arena.os.config().always_huge_pages;
        let margin = if is_huge { 2 * HUGE_PAGE_SIZE } else { self.arena.kind.step_bytes() / 4 };
        let needs_growth =
            || !(self.arena.is_mapped(offset) && self.arena.is_mapped(offset + margin));
        let mut steps = 0..=margin / CHUNK_SIZE;
        while needs_growth()
            && steps.next().is_some()
            && self.grow(UNIT_SIZE, offset + margin >= self.arena.length())
        {}
    }

    fn grow(&self, min_bytes: usize, may_extend: bool) -> bool {
        self.arena.grow(min_bytes, may_extend).map(|offsets| self.release_range(offsets)).is_some()
    }
}
