//! Recomputes the pool's counters from its descriptors, and panics on any broken invariant.

use core::sync::atomic::Ordering::Relaxed;

use crate::bits::{bit_range, iter_set_bits};
use crate::budget::Budget;
use crate::chunk::{Chunk, PurgePass, SearchKey, UNIT_SIZE, UNITS_PER_CHUNK};
use crate::class::{MAX_UNITS_PER_SLAB, PackedClass};
use crate::heap::Heap;
use crate::os::Os;
use crate::pages::{GRANULE_SIZE, GRANULES_PER_UNIT, PageState, PageStates, get_page_state};
use crate::pool::Pool;
use crate::slab::Slab;

/// Totals computed by [`Pool::audit`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Audit {
    /// Committed bytes of the block heap.
    pub committed_bytes: usize,
    /// Allocated bitmaps, caches and thread entries.
    pub metadata_blocks: u64,
    /// The cache budget in use.
    pub reserved_cache_bytes: usize,
}

impl<O: Os> Pool<O> {
    /// Checks every invariant, and calls `on_block` with the address of each live or cached block, in
    /// ascending order. No other thread may use the pool concurrently.
    pub fn audit(&self, mut on_block: impl FnMut(usize)) -> Audit {
        self.metadata_heap.audit(&mut |_| {});
        Audit {
            committed_bytes: self.block_heap.audit(&mut on_block),
            metadata_blocks: self.metadata_heap.usage().held_blocks,
            reserved_cache_bytes: self.registry.budgets.0.iter().map(Budget::reserved_bytes).sum(),
        }
    }
}

impl<O: Os> Heap<O> {
    /// Returns the committed bytes.
    fn audit(&self, on_block: &mut impl FnMut(usize)) -> usize {
        let (arena, footprint) = (&self.pages.arena, &self.pages.footprint);
        let (mut bytes_by_state, mut held_count, mut large_bytes, mut resident) = ([0; 3], 0, 0, 0);
        for chunk in arena.chunks(0..usize::MAX) {
            self.audit_chunk(chunk, &mut |address| {
                match arena.find_large_block(address) {
                    Some(block) => large_bytes += block.len(),
                    None => held_count += 1,
                }
                on_block(address);
            });
            for granule in 0..UNITS_PER_CHUNK * GRANULES_PER_UNIT {
                bytes_by_state[get_page_state(chunk, granule) as usize] += GRANULE_SIZE;
            }
            for unit in chunk.units.iter().filter(|unit| unit.last_class().get().is_some()) {
                resident += PageStates::from_unit(unit).get_resident_bytes(arena.os.config().advice)
                    as usize;
            }
        }
        let counters =
            [&footprint.dirty, &footprint.advised, &footprint.resident, &self.large_bytes];
        let [_, dirty, advised] = bytes_by_state;
        assert_eq!(
            counters.map(|bytes| bytes.load(Relaxed)),
            [dirty, advised, resident, large_bytes]
        );
        assert!(footprint.peak.load(Relaxed) >= resident, "peak bytes");
        assert_eq!(self.usage().held_blocks, held_count, "held blocks");
        self.get_committed_bytes()
    }

    fn audit_chunk(&self, chunk: Chunk, on_block: &mut impl FnMut(usize)) {
        let (arena, free, mut slab_units) = (&self.pages.arena, chunk.free.load(Relaxed), 0);
        let is_indexed = |key| {
            arena.find_chunk(key, chunk.index).is_some_and(|found| found.index == chunk.index)
        };
        for unit_index in 0..UNITS_PER_CHUNK {
            let Ok(slab) = Slab::lock(chunk, unit_index) else { panic!("a slab is locked") };
            let address = arena.base() + chunk.offset_of(unit_index);
            if let Some(slab) = slab {
                let units = bit_range(unit_index, slab.class.layout().unit_count());
                assert_eq!(units & (slab_units | free), 0, "a unit has two owners");
                assert!(
                    iter_set_bits(units)
                        .all(|index| arena.get_unit_class(chunk, index) == slab.class.pack())
                );
                slab_units |= units;
                let is_partial = chunk.partial.load(Relaxed) >> unit_index & 1 != 0;
                let is_reachable = is_partial && is_indexed(SearchKey::Partial(slab.class));
                assert!(is_reachable || !slab.bitmap().has_free(), "a partial slab is not indexed");
                self.audit_slab(&slab, on_block);
            } else if let Some(block) = arena.find_large_block(address) {
                assert_eq!((slab_units | free) >> unit_index & 1, 0, "a unit has two owners");
                assert!(
                    block.contains(&address)
                        && PageStates::from_unit(chunk.unit(unit_index)).is_all_dirty()
                );
                if block.start == address {
                    on_block(address);
                }
            } else if slab_units >> unit_index & 1 == 0 {
                let is_free = free >> unit_index & 1 != 0;
                assert_eq!(is_free, arena.is_mapped(chunk.offset_of(unit_index)), "unit leaked");
                assert!(arena.get_unit_class(chunk, unit_index) == PackedClass::NONE);
                let is_dirty = !PageStates::from_unit(chunk.unit(unit_index)).is_all_clean();
                assert!(!is_dirty || is_free && chunk.dirty.load(Relaxed) >> unit_index & 1 != 0);
            }
        }

        assert!(free == 0 || is_indexed(SearchKey::FreeRun(1)), "free units are not indexed");
        assert!(free != u64::MAX || is_indexed(SearchKey::FreeRun(MAX_UNITS_PER_SLAB)));
        for pass in [PurgePass::Release, PurgePass::Advise] {
            assert!(
                chunk.purge_mask(pass).load(Relaxed) == 0 || is_indexed(SearchKey::Marked(pass))
            );
        }
    }

    fn audit_slab(&self, slab: &Slab, on_block: &mut impl FnMut(usize)) {
        let (size, start) = (slab.class.size(), slab.unit_index * UNIT_SIZE);
        let allocated =
            (0..slab.class.layout().capacity()).filter(|&index| !slab.bitmap().is_free(index));
        for offset in allocated.map(|index| start + index * size) {
            let mut granules = offset / GRANULE_SIZE..(offset + size).div_ceil(GRANULE_SIZE);
            assert!(
                granules.all(|index| get_page_state(slab.chunk, index) == PageState::Dirty),
                "live block in a page that is not dirty"
            );
            on_block(self.pages.arena.address(slab.chunk.offset_of(0) + offset).addr());
        }
    }
}
