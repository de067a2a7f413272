//! A slab: a run of units divided into blocks of one class, with an out-of-line bitmap of free blocks.

use core::ops::Range;
use core::ptr::{NonNull, with_exposed_provenance};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use spin::mutex::SpinMutexGuard;

use crate::arena::Arena;
use crate::bits::{bit_range, iter_set_bits};
use crate::chunk::{Chunk, INLINE_WORDS, SearchKey, Unit};
use crate::class::{Class, PackedClass, SlabLayout};
use crate::os::Os;
use crate::page_heap::{OwnedUnits, PageHeap};
use crate::pages::{GRANULE_SIZE, GRANULES_PER_UNIT, IdleGranules};

/// An element of a bin's storage or of a batch: the address of one block.
pub type Slot = AtomicPtr<u8>;

type SlabGuard = SpinMutexGuard<'static, PackedClass>;

/// A set bit is a free block.
#[derive(Clone, Copy)]
pub struct Bitmap {
    pub words: &'static [AtomicU64],
    capacity: usize,
}

impl Bitmap {
    /// Returns the bitmap's size in bytes if it exceeds `INLINE_WORDS`.
    pub fn external_bytes(layout: SlabLayout) -> Option<usize> {
        (layout.bitmap_words() > INLINE_WORDS).then(|| layout.bitmap_words() * size_of::<u64>())
    }

    /// # Safety
    /// A slab with `layout` starts at `unit`, and the caller holds its lock or one of its blocks. Once
    /// it holds neither, the words stay readable but may be stale.
    #[inline(always)]
    pub unsafe fn from_unit(unit: &'static Unit, layout: SlabLayout) -> Self {
        let count = layout.bitmap_words();
        let words = unit.bitmap.get(..count).unwrap_or_else(|| {
            let start = with_exposed_provenance(unit.bitmap[0].load(Relaxed) as usize);
            // SAFETY: `Slab::create` stored the address of `count` words, and metadata is never
            // unmapped.
            unsafe { core::slice::from_raw_parts(start, count) }
        });
        Self { words, capacity: layout.capacity() }
    }

    /// Returns the mask of the bits in word `word_index` that correspond to blocks.
    #[inline(always)]
    pub fn get_valid_mask(self, word_index: usize) -> u64 {
        bit_range(0, (self.capacity - word_index * 64).min(64))
    }

    pub fn is_all_free(self) -> bool {
        let mut words = self.words.iter().enumerate();
        words.all(|(index, word)| word.load(SeqCst) == self.get_valid_mask(index))
    }

    pub fn has_free(self) -> bool {
        self.words.iter().any(|word| word.load(SeqCst) != 0)
    }

    fn are_all_free(self, indices: Range<usize>) -> bool {
        let words =
            self.words.iter().enumerate().take(indices.end.div_ceil(64)).skip(indices.start / 64);
        indices.is_empty() || { words }.all(|(word_index, word)| {
            let first = indices.start.saturating_sub(word_index * 64);
            !word.load(SeqCst) & bit_range(first, (indices.end - word_index * 64).min(64) - first)
                == 0
        })
    }

    pub fn is_free(self, index: usize) -> bool {
        self.words.get(index / 64).is_some_and(|word| word.load(SeqCst) >> (index % 64) & 1 != 0)
    }
}

/// A locked slab. The lock guards taking its blocks, releasing its pages and destroying it.
pub struct Slab {
    lock: SlabGuard,
    pub chunk: Chunk,
    /// The index of its first unit in `chunk`.
    pub unit_index: usize,
    pub class: Class,
}

/// Another thread holds the slab's lock.
pub struct LockBusy;

impl Slab {
    /// Tries to lock the slab that starts at `unit_index`. Returns `Ok(None)` if there is none.
    #[inline]
    pub fn lock(chunk: Chunk, unit_index: usize) -> Result<Option<Self>, LockBusy> {
        let lock = chunk.unit(unit_index).slab.try_lock().ok_or(LockBusy)?;
        if lock.get().is_none() {
            // A delayed free into a destroyed slab may have set the unit's partial bit.
            clear_partial_bit(chunk, unit_index);
        }
        Ok(Self::from_guard(lock, chunk, unit_index))
    }

    /// A purge holds up to 64 slabs on the stack, and a guard is smaller than a `Slab`.
    pub fn into_guard(self) -> SlabGuard {
        self.lock
    }

    pub fn from_guard(lock: SlabGuard, chunk: Chunk, unit_index: usize) -> Option<Self> {
        lock.get().map(|class| Self { lock, chunk, unit_index, class })
    }

    /// Turns `run` into a slab of free blocks of `class`. `external_bitmap` has the size given by
    /// [`Bitmap::external_bytes`]. Returns `Err(run)` if another thread holds the first unit's lock.
    pub fn create(
        run: OwnedUnits,
        class: Class,
        external_bitmap: Option<NonNull<u8>>,
        PageHeap { arena, footprint, .. }: &PageHeap<impl Os>,
    ) -> Result<Self, OwnedUnits> {
        let (chunk, unit_index) = (run.chunk, run.units.trailing_zeros() as usize);
        let first = chunk.unit(unit_index);
        let Some(mut lock) = first.slab.try_lock() else { return Err(run) };
        *lock = class.pack();
        clear_partial_bit(chunk, unit_index);
        if let Some(words) = external_bitmap {
            first.bitmap[0].store(words.as_ptr().expose_provenance() as u64, Relaxed);
        }
        let slab = Self { lock, chunk, unit_index, class };
        let bitmap = slab.bitmap();
        for (word_index, word) in bitmap.words.iter().enumerate() {
            word.store(bitmap.get_valid_mask(word_index), Relaxed);
        }
        footprint.set_class(arena.os.config().advice, chunk, run.units, class.pack());
        arena.assign_units(chunk, unit_index, class.layout().unit_count(), class.pack());
        Ok(slab)
    }

    pub fn first_unit(&self) -> &'static Unit {
        self.chunk.unit(self.unit_index)
    }

    #[inline(always)]
    pub fn bitmap(&self) -> Bitmap {
        // SAFETY: `self` holds the lock of the slab that starts at this unit.
        unsafe { Bitmap::from_unit(self.first_unit(), self.class.layout()) }
    }

    /// Moves free blocks with indices from `first` on into `out`, filling it from its end so that a bin
    /// pops them in address order. Returns the block count.
    pub fn take(&self, first: usize, out: &[Slot], arena: &Arena<impl Os>) -> usize {
        let (start, size) =
            (arena.address(self.chunk.offset_of(self.unit_index)), self.class.size());
        let (mut slots, mut start_mask) = (out.iter().rev(), u64::MAX << (first % 64));
        for (word_index, word) in self.bitmap().words.iter().enumerate().skip(first / 64) {
            let free = word.load(SeqCst) & core::mem::replace(&mut start_mask, u64::MAX);
            let (mut remaining, word_start) = (free, start.wrapping_add(word_index * 64 * size));
            while remaining != 0
                && let Some(slot) = slots.next()
            {
                let offset = remaining.trailing_zeros() as usize * size;
                slot.store(word_start.wrapping_add(offset), Relaxed);
                remaining &= remaining - 1;
            }
            if remaining != free {
                word.fetch_and(!(free ^ remaining), SeqCst);
            }
            if slots.len() == 0 {
                break;
            }
        }
        out.len() - slots.len()
    }

    /// Indexes the slab as partial if it has a free block, and otherwise clears its partial bit.
    pub fn update_partial_index(&self) {
        if !self.bitmap().has_free() {
            clear_partial_bit(self.chunk, self.unit_index);
        }
        if self.bitmap().has_free() {
            self.chunk.insert_partial_slab(self.unit_index, self.class);
            // A delayed free into a destroyed slab may have set the bit under another class.
            self.chunk.insert_into_index(SearchKey::Partial(self.class));
        }
    }

    /// Finds the granules that overlap no live block, then evaluates `is_due` and returns it. If it is
    /// true, adds them to `idle`.
    pub fn collect_idle_granules(
        &self,
        idle: &mut IdleGranules,
        is_due: impl Fn(&Unit) -> bool,
    ) -> bool {
        let (layout, bitmap) = (self.class.layout(), self.bitmap());
        let is_idle = |&granule: &usize| {
            let first = layout.get_block_index(granule * GRANULE_SIZE);
            let end = (layout.get_block_index((granule + 1) * GRANULE_SIZE - 1) + 1)
                .min(layout.capacity());
            bitmap.are_all_free(first..end)
        };
        let granules = (0..layout.unit_count() * GRANULES_PER_UNIT).filter(is_idle);
        let idle_mask = granules.fold(0, |idle_mask, granule| idle_mask | 1 << granule);
        let is_due = is_due(self.first_unit());
        if is_due {
            iter_set_bits(idle_mask)
                .for_each(|granule| idle.add(self.unit_index * GRANULES_PER_UNIT + granule));
        }
        is_due
    }

    /// Destroys a slab whose blocks are all free. Returns its units, which inherit its timestamps, and
    /// its external bitmap, if any.
    pub fn destroy(mut self, arena: &Arena<impl Os>) -> (OwnedUnits, Option<NonNull<u8>>) {
        let (chunk, first, layout) = (self.chunk, self.first_unit(), self.class.layout());
        let external_bitmap =
            Bitmap::external_bytes(layout).map(|_| NonNull::from(self.bitmap().words).cast());
        clear_partial_bit(chunk, self.unit_index);
        arena.assign_units(chunk, self.unit_index, layout.unit_count(), PackedClass::NONE);
        for unit in (self.unit_index + 1..self.unit_index + layout.unit_count())
            .map(|index| chunk.unit(index))
        {
            unit.copy_history(first);
        }
        *self.lock = PackedClass::NONE;
        let units = bit_range(self.unit_index, layout.unit_count());
        (OwnedUnits { chunk, units }, external_bitmap)
    }
}

/// The caller holds the unit's lock.
fn clear_partial_bit(chunk: Chunk, unit_index: usize) {
    chunk.clear_unit_bits(&chunk.partial, 1 << unit_index);
}
