//! Selects a chunk's idle pages, and returns them to the OS.

use core::sync::atomic::Ordering::SeqCst;

use crate::bits::iter_set_bits;
use crate::chunk::{Chunk, PURGE_DELAY_MS, PurgePass, SearchKey, UNITS_PER_CHUNK, Unit};
use crate::heap::HeapContext;
use crate::os::{Advice, Os};
use crate::page_heap::{OwnedUnits, PageHeap};
use crate::pages::IdleGranules;
use crate::slab::{LockBusy, Slab};
use crate::time::Time;

/// The estimated cost of checking one unit's timestamps, and of searching one slab for idle pages.
const UNIT_NS: usize = 30;
const SLAB_NS: usize = 300;

/// Which idle pages to purge, and how.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PurgePolicy {
    /// Release pages idle for `PURGE_DELAY_MS`, unless they are periodically reused.
    Adaptive,
    /// Release pages idle for this many milliseconds.
    IdleFor(u32),
    /// Release idle pages of any age, unless they were just reused right after a purge.
    Cold,
    /// Release all idle pages.
    All,
    /// Advise idle pages of any age, unless they were just reused twice in that way.
    Advise,
}

impl PurgePolicy {
    pub fn pass(self) -> PurgePass {
        if self == Self::Advise { PurgePass::Advise } else { PurgePass::Release }
    }

    fn is_due(self, unit: &Unit, now: Time) -> bool {
        let is_older = |ms: u32| i64::from(now.since(unit.last_free_time.get())) >= i64::from(ms);
        match self {
            Self::Adaptive => is_older(PURGE_DELAY_MS) && !unit.is_periodically_reused(now),
            Self::IdleFor(ms) => is_older(ms),
            Self::Cold => unit.get_quick_reuse_count(now) == 0,
            Self::Advise => unit.get_quick_reuse_count(now) < 2,
            Self::All => true,
        }
    }
}

impl<O: Os> HeapContext<'_, O> {
    /// Applies `policy` to the marked units of `chunk`, and charges the cost to the meter. Free units and
    /// sparse slabs are purged together, which gives longer runs and fewer system calls.
    pub fn purge(self, chunk: Chunk, policy: PurgePolicy) {
        let (purge_mask, is_due) =
            (chunk.purge_mask(policy.pass()), |unit: &Unit| policy.is_due(unit, self.now));
        let filter_due = |units: u64| {
            iter_set_bits(units)
                .filter(|&unit_index| is_due(chunk.unit(unit_index)))
                .fold(0, |due, unit_index| due | 1 << unit_index)
        };
        let marked = purge_mask.load(SeqCst);
        self.meter.charge((1 + marked.count_ones() as usize) * UNIT_NS);
        let due = filter_due(marked);
        // Units that the advise pass skips are left to the release pass.
        let processed = if policy == PurgePolicy::Advise { marked } else { due };
        chunk.clear_unit_bits(purge_mask, processed);
        if purge_mask.load(SeqCst) == 0 {
            chunk.remove_from_index_unless(SearchKey::Marked(policy.pass()), || {
                purge_mask.load(SeqCst) != 0
            });
        }
        if due == 0 {
            return;
        }

        let (owned, mut idle) = (OwnedUnits::take_all_free(chunk), IdleGranules::NONE);
        let idle_units = filter_due(owned.units) | owned.units & !owned.dirty_units();
        iter_set_bits(idle_units).for_each(|unit_index| idle.add_unit(unit_index));
        let mut locks = [const { None }; UNITS_PER_CHUNK];
        for unit_index in iter_set_bits(due & !owned.units) {
            self.meter.charge(SLAB_NS);
            match Slab::lock(chunk, unit_index) {
                Ok(Some(slab)) if slab.collect_idle_granules(&mut idle, is_due) => {
                    locks[unit_index] = Some(slab.into_guard());
                }
                Ok(Some(_)) | Err(LockBusy) => chunk.mark_for_pass(policy.pass(), 1 << unit_index),
                // The unit's current owner marks it again if necessary.
                Ok(None) => {}
            }
        }
        self.release_pages(chunk, &idle, policy);

        // A concurrent pass may have cleared the marks of these units while we owned them.
        let released = if policy == PurgePolicy::Advise { 0 } else { idle_units };
        chunk.mark_for_pass(PurgePass::Release, owned.release_units() & !released);
        for (unit_index, lock) in locks.iter_mut().enumerate() {
            if let Some(slab) =
                lock.take().and_then(|lock| Slab::from_guard(lock, chunk, unit_index))
            {
                self.free_slab_if_empty(slab);
            }
        }
    }

    /// Applies `policy`, which must not be `Advise`, to every marked chunk of both heaps.
    #[cold]
    pub fn purge_all(self, policy: PurgePolicy) {
        for context in [self, self.to_metadata_heap()] {
            let chunks =
                context.heap.pages.arena.find_chunks(SearchKey::Marked(PurgePass::Release), 0);
            chunks.for_each(|chunk| context.purge(chunk, policy));
        }
    }

    /// Where address space is limited, or every mapped page is locked, unmaps the free chunks that are due.
    pub fn unmap_if_scarce(self, policy: PurgePolicy) {
        if self.heap.pages.arena.os.is_address_space_scarce() {
            self.heap
                .pages
                .shrink(|chunk| chunk.units.iter().all(|unit| policy.is_due(unit, self.now)));
        }
    }

    fn release_pages(self, chunk: Chunk, idle: &IdleGranules, policy: PurgePolicy) {
        let PageHeap { arena, footprint, .. } = &self.heap.pages;
        if policy != PurgePolicy::Advise {
            self.meter.charge(footprint.discard(arena, chunk, idle));
        }
        if policy == PurgePolicy::Advise || arena.os.config().advice == Advice::Releases {
            self.meter.charge(footprint.advise(arena, chunk, idle));
        }
    }
}
