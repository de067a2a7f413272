//! Tracks the state of pages, and commits, discards and advises them.
//!
//! ```text
//! clean -> dirty <-> advised
//!   ^--------+----------+
//! ```
//!
//! A clean page is zeroed and not resident. An advised page holds its old contents or zeros. State is
//! tracked per granule of 4 KiB, the smallest supported page size.

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::arena::Arena;
use crate::bits::{bit_range, iter_set_bits};
use crate::chunk::{Chunk, UNIT_SIZE, UNITS_PER_CHUNK, Unit};
use crate::class::{Class, PackedClass};
use crate::meter::Meter;
use crate::os::{Advice, Os};
use crate::poison;

pub const GRANULE_SIZE: usize = 4096;
pub const GRANULES_PER_UNIT: usize = UNIT_SIZE / GRANULE_SIZE;
const GRANULES_PER_CHUNK: usize = GRANULES_PER_UNIT * UNITS_PER_CHUNK;
const FULL_UNIT_MASK: u8 = (1 << GRANULES_PER_UNIT) - 1;
/// The estimated cost of discarding or advising: per system call, and per granule.
const SYSTEM_CALL_NS: usize = 2000;
const GRANULE_NS: usize = 250;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PageState {
    Clean,
    Dirty,
    Advised,
}

/// One unit's granules: bits 0..4 are set if dirty, and bits 4..8 if advised.
#[derive(Clone, Copy)]
pub struct PageStates(u8);

impl PageStates {
    #[inline(always)]
    pub fn from_unit(unit: &Unit) -> Self {
        Self(unit.pages.load(Relaxed))
    }

    pub fn is_all_clean(self) -> bool {
        self.0 == 0
    }

    pub fn is_all_dirty(self) -> bool {
        self.0 == FULL_UNIT_MASK
    }

    fn get(self, granule: usize) -> PageState {
        match self.0 >> granule & 0x11 {
            0 => PageState::Clean,
            1 => PageState::Dirty,
            _ => PageState::Advised,
        }
    }

    /// `granules` is a mask of four bits.
    fn with(self, granules: u8, state: PageState) -> Self {
        Self(self.0 & !(0x11 * granules) | ([0, 1, 0x10][state as usize] * granules))
    }

    fn dirty_bytes(self) -> isize {
        (self.0 & FULL_UNIT_MASK).count_ones() as isize * GRANULE_SIZE as isize
    }

    fn advised_bytes(self) -> isize {
        (self.0 >> GRANULES_PER_UNIT).count_ones() as isize * GRANULE_SIZE as isize
    }

    pub fn get_resident_bytes(self, advice: Advice) -> isize {
        self.dirty_bytes() + if advice == Advice::Lazy { self.advised_bytes() } else { 0 }
    }
}

/// `granule` is an index within `chunk`.
pub fn get_page_state(chunk: Chunk, granule: usize) -> PageState {
    PageStates::from_unit(chunk.unit(granule / GRANULES_PER_UNIT)).get(granule % GRANULES_PER_UNIT)
}

/// The set of a chunk's granules that overlap no live block, in units that the caller owns.
pub struct IdleGranules([u8; UNITS_PER_CHUNK]);

impl IdleGranules {
    pub const NONE: Self = Self([0; UNITS_PER_CHUNK]);

    pub fn add_unit(&mut self, unit_index: usize) {
        self.0[unit_index % UNITS_PER_CHUNK] = FULL_UNIT_MASK;
    }

    pub fn add(&mut self, granule: usize) {
        self.0[granule / GRANULES_PER_UNIT % UNITS_PER_CHUNK] |= 1 << (granule % GRANULES_PER_UNIT);
    }

    fn contains(&self, granule: usize) -> bool {
        self.0[granule / GRANULES_PER_UNIT % UNITS_PER_CHUNK] >> (granule % GRANULES_PER_UNIT) & 1
            != 0
    }
}

/// The state that pages had before `commit_pages`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PriorPageState {
    AllDirty,
    AllClean,
    Mixed,
}

/// Byte counts of an arena's pages, by state. All accesses are Relaxed.
#[repr(align(64))]
pub struct Footprint {
    pub dirty: AtomicUsize,
    pub advised: AtomicUsize,
    /// Dirty, or advised but still charged to the process. It omits the units that a large block had
    /// last, because the program may never have touched their pages.
    pub resident: AtomicUsize,
    pub peak: AtomicUsize,
    /// The cumulative decrease of `resident` by purges.
    pub released: AtomicU64,
    /// The same by last unpadded class. Index 0 is for large blocks, which `released` omits.
    pub released_by_class: [AtomicU64; Class::COUNT],
}

impl Footprint {
    pub const fn new() -> Self {
        // SAFETY: every field is an atomic integer, for which zero is valid.
        unsafe { core::mem::zeroed() }
    }

    /// Records that `units`, which the caller owns, become a slab of `class`, or a large block if `NONE`.
    pub fn set_class(&self, advice: Advice, chunk: Chunk, units: u64, class: PackedClass) {
        let mut moved_bytes = 0;
        for unit in iter_set_bits(units).map(|unit_index| chunk.unit(unit_index)) {
            if unit.last_class().get().is_some() != class.get().is_some() {
                moved_bytes += PageStates::from_unit(unit).get_resident_bytes(advice);
            }
            unit.set_last_class(class);
        }
        self.add_resident(if class.get().is_some() { moved_bytes } else { -moved_bytes });
    }

    /// Marks the pages under `bytes` (offsets in `chunk`) dirty. The caller owns their units.
    #[inline]
    pub fn commit_pages(
        &self,
        arena: &Arena<impl Os>,
        chunk: Chunk,
        bytes: Range<usize>,
        meter: &Meter,
    ) -> PriorPageState {
        let mut units = bytes.start / UNIT_SIZE..bytes.end.div_ceil(UNIT_SIZE);
        if units.all(|unit_index| PageStates::from_unit(chunk.unit(unit_index)).is_all_dirty()) {
            return PriorPageState::AllDirty;
        }
        let config = arena.os.config();
        let page_mask = config.page_size.min(UNIT_SIZE) - 1;
        let end = ((bytes.end - 1) | page_mask) + 1;
        let granules = (bytes.start & !page_mask) / GRANULE_SIZE..end / GRANULE_SIZE;
        let has_state = |state| move |granule| get_page_state(chunk, granule) == state;
        if granules.clone().all(has_state(PageState::Dirty)) {
            return PriorPageState::AllDirty;
        }
        let is_zero = granules.clone().all(has_state(PageState::Clean)) && !config.poison;
        for run in find_runs(granules.clone(), 1, has_state(PageState::Advised)) {
            arena.os.reuse(get_start_address(arena, chunk, &run), run.len() * GRANULE_SIZE);
        }
        if config.poison {
            for run in
                find_runs(granules.clone(), 1, |granule| !has_state(PageState::Dirty)(granule))
            {
                // SAFETY: the caller owns these pages, and only dirty pages contain live blocks.
                unsafe {
                    poison::fill(get_start_address(arena, chunk, &run), run.len() * GRANULE_SIZE)
                };
            }
        }
        meter.record_growth(self.set_state(arena, chunk, granules, PageState::Dirty) as usize);
        if is_zero { PriorPageState::AllClean } else { PriorPageState::Mixed }
    }

    /// Discards the `idle` granules, in maximal runs aligned to `Config::discard_size`. Returns the
    /// estimated cost in nanoseconds.
    pub fn discard(&self, arena: &Arena<impl Os>, chunk: Chunk, idle: &IdleGranules) -> usize {
        let Some(size) = arena.os.config().discard_size else { return 0 };
        let is_needed = |run: &Range<usize>| {
            run.clone().any(|granule| get_page_state(chunk, granule) != PageState::Clean)
        };
        let runs =
            find_runs(0..GRANULES_PER_CHUNK, size / GRANULE_SIZE, |granule| idle.contains(granule));
        // SAFETY: `idle` granules overlap no live block, and the caller owns their units.
        let discard = |start, bytes| unsafe { arena.os.discard(start, bytes) };
        self.purge_runs(arena, chunk, runs.filter(is_needed), PageState::Clean, discard)
    }

    /// Calls `Os::advise_free` on the dirty pages in `idle`. Returns the estimated cost in nanoseconds.
    pub fn advise(&self, arena: &Arena<impl Os>, chunk: Chunk, idle: &IdleGranules) -> usize {
        let should_advise =
            |granule| idle.contains(granule) && get_page_state(chunk, granule) == PageState::Dirty;
        let granules_per_page = arena.os.config().page_size / GRANULE_SIZE;
        let runs = find_runs(0..GRANULES_PER_CHUNK, granules_per_page, should_advise);
        // SAFETY: `idle` granules overlap no live block, and the caller owns their units.
        let advise = |start, bytes| unsafe { arena.os.advise_free(start, bytes) };
        self.purge_runs(arena, chunk, runs, PageState::Advised, advise)
    }

    /// Records that `chunk`, which the caller owns, has been unmapped.
    pub fn record_unmap(&self, arena: &Arena<impl Os>, chunk: Chunk) {
        self.set_state(arena, chunk, 0..GRANULES_PER_CHUNK, PageState::Clean);
    }

    fn purge_runs(
        &self,
        arena: &Arena<impl Os>,
        chunk: Chunk,
        runs: impl Iterator<Item = Range<usize>>,
        new: PageState,
        system_call: impl Fn(*mut u8, usize) -> bool,
    ) -> usize {
        let mut cost_ns = 0;
        for run in runs {
            cost_ns += SYSTEM_CALL_NS + run.len() * GRANULE_NS;
            if system_call(get_start_address(arena, chunk, &run), run.len() * GRANULE_SIZE) {
                self.set_state(arena, chunk, run, new);
            }
        }
        cost_ns
    }

    /// Returns the increase in dirty bytes.
    fn set_state(
        &self,
        arena: &Arena<impl Os>,
        chunk: Chunk,
        granules: Range<usize>,
        state: PageState,
    ) -> isize {
        let (advice, [mut dirty, mut advised, mut resident]) = (arena.os.config().advice, [0; 3]);
        for unit_index in
            granules.start / GRANULES_PER_UNIT..granules.end.div_ceil(GRANULES_PER_UNIT)
        {
            let (unit, first) = (chunk.unit(unit_index), unit_index * GRANULES_PER_UNIT);
            let start = granules.start.saturating_sub(first);
            let mask = bit_range(start, (granules.end - first).min(GRANULES_PER_UNIT) - start);
            let old = PageStates::from_unit(unit);
            let new = old.with(mask as u8, state);
            unit.pages.store(new.0, Relaxed);
            if new.dirty_bytes() < old.dirty_bytes() {
                unit.was_purged.store(true, Relaxed);
            }
            dirty += new.dirty_bytes() - old.dirty_bytes();
            advised += new.advised_bytes() - old.advised_bytes();
            let growth = new.get_resident_bytes(advice) - old.get_resident_bytes(advice);
            resident += if unit.last_class().get().is_some() { growth } else { 0 };
            if growth < 0 {
                self.released_by_class
                    [unit.last_class().get().map_or(0, |class| class.to_unpadded().index())]
                .fetch_add(-growth as u64, Relaxed);
            }
        }
        add_to_counter(&self.dirty, dirty);
        add_to_counter(&self.advised, advised);
        self.add_resident(resident);
        if resident < 0 {
            self.released.fetch_add(-resident as u64, Relaxed);
        }
        dirty
    }

    fn add_resident(&self, bytes: isize) {
        let resident = add_to_counter(&self.resident, bytes);
        if resident > self.peak.load(Relaxed) {
            self.peak.fetch_max(resident, Relaxed);
        }
    }
}

/// Returns the new value, or 0 without accessing `counter` if `bytes` is 0.
fn add_to_counter(counter: &AtomicUsize, bytes: isize) -> usize {
    if bytes == 0 {
        0
    } else {
        counter.fetch_add(bytes as usize, Relaxed).wrapping_add_signed(bytes)
    }
}

fn get_start_address(arena: &Arena<impl Os>, chunk: Chunk, granules: &Range<usize>) -> *mut u8 {
    arena.address(chunk.offset_of(0) + granules.start * GRANULE_SIZE)
}

/// Iterates over the maximal runs that satisfy `predicate`, trimmed to multiples of `alignment`.
fn find_runs(
    mut granules: Range<usize>,
    alignment: usize,
    predicate: impl Fn(usize) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    core::iter::from_fn(move || {
        loop {
            let first = granules.find(|&granule| predicate(granule))?;
            let last = granules.end;
            let end = granules.find(|&granule| !predicate(granule)).unwrap_or(last);
            let run =
                (first + alignment - 1) & alignment.wrapping_neg()..end & alignment.wrapping_neg();
            if !run.is_empty() {
                return Some(run);
            }
        }
    })
}
