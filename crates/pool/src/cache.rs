//! The slow paths behind [`Bins`], and the policy for bin capacities.
//!
//! A bin starts with capacity 0, and doubles on misses up to `BASE_BIN_CAPACITY`. Beyond that it
//! doubles on an underflow that follows an overflow, and halves on two consecutive overflows. Every 256
//! ms a collection flushes the blocks below the low-water mark, and releases their capacity.

use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::fence;

use crate::Block;
use crate::bins::{Bin, Bins};
use crate::budget::{Budget, Budgets, get_slot_cost};
use crate::class::Class;
use crate::heap::HeapContext;
use crate::os::{HeapErrorKind, Os};
use crate::slab::Slot;
use crate::time::Time;

/// `(blocks, bytes)`: whichever allows fewer blocks applies.
type CapacityLimit = (usize, usize);
/// Two refill batches.
const BASE_BIN_CAPACITY: CapacityLimit = (255, 32 << 10);
const MAX_BIN_CAPACITY: CapacityLimit = (16383, 2 << 20);
/// The limit for growth on overflow. Each block cached by a free-only thread may pin a page.
const FREE_ONLY_BIN_CAPACITY: CapacityLimit = (63, 32 << 10);
const INITIAL_BIN_CAPACITY: CapacityLimit = (INITIAL_SLOT_COUNT, 2 << 10);
const INITIAL_SLOT_COUNT: usize = 7;
/// A bin's storage has a power-of-two number of slots, and at least this many.
const MIN_STORAGE_SLOTS: usize = 8;
/// Slots searched to confirm a double free. Older blocks have rarely survived in `recent_frees`.
const MAX_DOUBLE_FREE_SEARCH: usize = 1024;
/// The `low_water_address` of a closed bin, on which every `pop` fails.
const CLOSED: u32 = u32::MAX;
/// The minimum time between two collections of a cache, counted from a reading of the exact clock.
/// [`Bins`] relies on every CPU seeing a store within it (that takes microseconds).
const MIN_COLLECTION_INTERVAL_MS: i32 = 12;
/// A collection checks its meter after this many blocks.
const COLLECTION_BATCH: usize = 128;
/// The estimated cost of collecting one bin, and of flushing one block from it.
const BIN_NS: usize = 30;
const BLOCK_NS: usize = 100;

/// The slow-path state of a bin; zeroed if it has no storage.
///
/// Invariant: the blocks are in the slots from `first_slot` to `Bin::top`, `first_slot >= 1`, and
/// `storage` has `capacity` slots from `first_slot` on.
struct BinState {
    storage: *mut Slot,
    slot_count: u16,
    first_slot: u16,
    capacity: u16,
    /// The recent maximum of `capacity`, restored on an underflow that follows an overflow.
    peak_capacity: u16,
    /// Underflows and overflows since the last growth.
    miss_count: u8,
    has_overflowed: bool,
}

/// Zero-initialized.
struct CacheState {
    states: [BinState; Class::COUNT],
    /// The cost of all bins' capacities, by [`Budgets::get_index`].
    reserved_bytes: [usize; 3],
    /// The number of classes that an unfinished collection has done.
    collected_count: usize,
    last_collection_time: Time,
}

/// One thread's cache. A `&mut Cache` implies that its lock is held.
pub struct Cache {
    bins: NonNull<Bins>,
    states: NonNull<CacheState>,
}

// SAFETY: the lock guards `states`, and only the owner thread accesses the cells in `bins`.
unsafe impl Send for Cache {}

impl Cache {
    pub fn new(context: HeapContext<'_, impl Os>) -> Option<Self> {
        let allocate_zeroed = |bytes| {
            // SAFETY: `memory` is a new allocation of at least `bytes` bytes.
            context
                .allocate_metadata(bytes)
                .inspect(|memory| unsafe { memory.write_bytes(0, bytes) })
        };
        let bins = allocate_zeroed(size_of::<Bins>())?;
        let Some(states) = allocate_zeroed(size_of::<CacheState>()) else {
            // SAFETY: `bins` came from `allocate_metadata`, and has not been shared.
            unsafe { context.free_metadata(bins) };
            return None;
        };
        let mut cache = Self { bins: bins.cast(), states: states.cast() };
        let (bins, states) = cache.split_borrow();
        states.last_collection_time = context.now;
        // A `longjmp` out of `pop` can leave a null `top` decremented, which only `CLOSED` rejects.
        bins.bins.iter().for_each(|bin| bin.low_water_address.store(CLOSED, Relaxed));
        Some(cache)
    }

    pub fn bins(&self) -> NonNull<Bins> {
        self.bins
    }

    fn split_borrow(&mut self) -> (&Bins, &mut CacheState) {
        // SAFETY: both are valid when zeroed and live until `destroy`; `&mut self` guards `states`.
        unsafe { (self.bins.as_ref(), self.states.as_mut()) }
    }

    /// Returns a handle to the slow paths of `class`.
    pub fn get_bin<'a, O: Os>(
        &'a mut self,
        class: Class,
        context: HeapContext<'a, O>,
        budgets: &'a Budgets,
    ) -> CacheBin<'a, O> {
        let (bins, CacheState { states, reserved_bytes, .. }) = self.split_borrow();
        let (bin, state) = (&bins.bins[class.index()], &mut states[class.index()]);
        let index = Budgets::get_index(class);
        let (reserved_bytes, budget) = (&mut reserved_bytes[index], &budgets.0[index]);
        CacheBin { class, bins, bin, state, reserved_bytes, context, budget }
    }

    /// Flushes the blocks unused since the last collection, and closes every bin so that the next
    /// collection can detect use. It skips a cache that was collected since shortly before `start_time`.
    /// Returns `false` if the meter ran out; the next call then resumes. Any thread may call it.
    pub fn collect(
        &mut self,
        start_time: Time,
        context: HeapContext<'_, impl Os>,
        budgets: &Budgets,
    ) -> bool {
        let CacheState { reserved_bytes, mut collected_count, last_collection_time, .. } =
            *self.split_borrow().1;
        let is_due = start_time.since(last_collection_time) >= MIN_COLLECTION_INTERVAL_MS;
        if reserved_bytes == [0; 3] || collected_count == 0 && !is_due {
            return true;
        }
        let mut classes = Class::all().skip(collected_count).peekable();
        while let Some(&class) = classes.peek().filter(|_| !context.meter.is_exhausted()) {
            if self.get_bin(class, context, budgets).collect() {
                classes.next();
                collected_count += 1;
            }
        }
        fence(SeqCst);
        let (state, is_finished) = (self.split_borrow().1, classes.peek().is_none());
        state.collected_count = if is_finished { 0 } else { collected_count };
        if collected_count > 0 {
            state.last_collection_time = Time::exact_now(context.heap.pages.arena.os);
        }
        is_finished
    }

    /// Returns the total size of the blocks in the bins.
    pub fn get_cached_bytes(
        &mut self,
        context: HeapContext<'_, impl Os>,
        budgets: &Budgets,
    ) -> usize {
        Class::all().map(|class| self.get_bin(class, context, budgets).len() * class.size()).sum()
    }

    /// Flushes all blocks and releases all capacity. Only the owner may call it, unless it has exited.
    pub fn drain(&mut self, context: HeapContext<'_, impl Os>, budgets: &Budgets) {
        Class::all().for_each(|class| self.get_bin(class, context, budgets).drain());
    }

    /// # Safety
    /// No fast path accesses the bins after this call.
    pub unsafe fn destroy(mut self, context: HeapContext<'_, impl Os>, budgets: &Budgets) {
        self.drain(context, budgets);
        // SAFETY: `new` got both from `allocate_metadata`, and no fast path uses the bins again.
        unsafe {
            context.free_metadata(self.bins.cast());
            context.free_metadata(self.states.cast());
        }
    }
}

pub struct CacheBin<'a, O> {
    class: Class,
    bins: &'a Bins,
    bin: &'a Bin,
    state: &'a mut BinState,
    reserved_bytes: &'a mut usize,
    context: HeapContext<'a, O>,
    budget: &'a Budget,
}

impl<'a, O: Os> CacheBin<'a, O> {
    /// Returns a block and whether it is known to be zeroed. Owner thread only.
    pub fn allocate(mut self) -> Option<(Block, bool)> {
        let (len, mut is_zero) = (self.len(), false);
        if len > 0 {
            // Lower the low-water mark in steps, so that it tracks the depth that pops reach.
            self.open_bin(if self.is_closed() { len.saturating_sub(2) } else { len / 2 });
        } else {
            let had_overflowed = core::mem::take(&mut self.state.has_overflowed);
            if had_overflowed
                && self.capacity() < self.state.peak_capacity.into()
                && !self.is_over_quota()
            {
                self.set_capacity(self.state.peak_capacity.into());
            }
            self.record_miss(if had_overflowed { MAX_BIN_CAPACITY } else { BASE_BIN_CAPACITY });
            self.state.peak_capacity = self.state.peak_capacity.max(self.state.capacity);
            let batch_size =
                self.capacity().min(self.get_max_capacity(BASE_BIN_CAPACITY)).div_ceil(2);
            if batch_size <= 1 {
                self.open_bin(0);
                return self
                    .context
                    .allocate_block(self.class)
                    .inspect(|&(block, _)| self.bins.remove_recent_free(block));
            }
            self.compact_storage();
            let count;
            (count, is_zero) = self.context.refill(self.class, self.get_slots(0, batch_size));
            self.set_blocks(self.get_slots(batch_size - count, count));
            self.open_bin(0);
        }
        Some((self.bins.pop_uncounted(self.class)?, is_zero))
    }

    /// Caches or flushes `block`, and aborts if the bin already contains it. Owner thread only.
    ///
    /// # Safety
    /// `block` is a live block of this class, and is not used after this call.
    pub unsafe fn free(mut self, block: Block) {
        if self.bins.is_recent_free(block) {
            let mut newest =
                self.get_slots(0, self.len()).iter().rev().take(MAX_DOUBLE_FREE_SEARCH);
            if newest.any(|slot| slot.load(Relaxed) == block.as_ptr()) {
                self.context.heap.abort_with_error(
                    HeapErrorKind::DoubleFree,
                    block.as_ptr(),
                    self.class.size(),
                );
            }
            // A false positive: blocks circulate between threads, so the other entries are stale too.
            self.bins.clear_recent_frees();
        }
        let mut low_water_count = self.get_low_water_count();
        if self.len() >= self.capacity() || self.is_over_quota() {
            let had_overflowed = core::mem::replace(&mut self.state.has_overflowed, true);
            let min_capacity = self.get_max_capacity(FREE_ONLY_BIN_CAPACITY);
            if had_overflowed && self.capacity() > min_capacity.max(INITIAL_SLOT_COUNT) {
                self.set_capacity((self.capacity() / 2).max(min_capacity));
            }
            self.record_miss(FREE_ONLY_BIN_CAPACITY);
            if self.len() >= self.capacity() {
                low_water_count = low_water_count
                    .saturating_sub(self.flush_oldest(self.len() - self.capacity() / 2));
                self.compact_storage();
            }
        }
        self.open_bin(low_water_count.min(self.len()));
        // SAFETY: `block` is a dead block of this class, and slot `len` exists if `len < capacity`.
        unsafe {
            if self.len() < self.capacity() {
                self.bins.push_at(self.bin, self.get_slot(self.len()), block);
            } else {
                self.bins.insert_recent_free(block);
                self.context.free_block(self.class, block);
            }
        }
    }

    /// Flushes one batch of unused blocks. If no more are left, closes the bin and returns `true`.
    fn collect(mut self) -> bool {
        let (is_idle, unused_count) = (self.is_closed(), self.get_low_water_count());
        let flushed_count = self.flush_oldest(unused_count.min(COLLECTION_BATCH));
        self.context.meter.charge(BIN_NS + flushed_count * BLOCK_NS);
        self.reduce_capacity(flushed_count.min(self.capacity()));
        if flushed_count < unused_count {
            return false;
        }
        if is_idle {
            self.reduce_capacity(self.capacity());
        } else {
            self.bin.low_water_address.store(CLOSED, Relaxed);
            self.bin.end.store(0, Relaxed);
        }
        self.state.peak_capacity = if is_idle { 0 } else { self.state.peak_capacity / 2 };
        true
    }

    fn drain(mut self) {
        if let Some(storage) = NonNull::new(self.state.storage) {
            self.flush_oldest(self.len());
            self.reduce_capacity(self.capacity());
            self.bin.end.store(0, Relaxed);
            self.bin.low_water_address.store(CLOSED, Relaxed);
            self.bin.top.store(null_mut(), Relaxed);
            (self.state.storage, self.state.slot_count, self.state.first_slot) = (null_mut(), 0, 0);
            // SAFETY: `storage` came from `allocate_metadata`, and `bin.top` no longer points into it.
            unsafe { self.context.free_metadata(storage.cast()) };
        }
    }

    /// Doubles the capacity up to `limit` after enough misses, or halves it if the cache is over quota.
    /// The first `INITIAL_SLOT_COUNT` slots are exempt, so that other bins cannot starve this one.
    fn record_miss(&mut self, limit: CapacityLimit) {
        let capacity = self.capacity();
        self.state.miss_count = self.state.miss_count.saturating_add(1);
        if self.is_over_quota() {
            self.set_capacity(capacity / 2);
        } else if capacity < self.get_max_capacity(limit)
            && self.state.miss_count >= self.budget.get_growth_miss_threshold()
        {
            self.state.miss_count = 0;
            let doubled = (2 * capacity + 1).max(self.get_max_capacity(INITIAL_BIN_CAPACITY));
            self.set_capacity(doubled.min(self.get_max_capacity(limit)));
        }
    }

    fn is_over_quota(&self) -> bool {
        self.capacity() > INITIAL_SLOT_COUNT && !self.budget.is_within_quota(*self.reserved_bytes)
    }

    /// Growth is skipped without budget or storage. After shrinking, the caller flushes the excess.
    fn set_capacity(&mut self, capacity: usize) {
        let Some(added_count) = capacity.checked_sub(self.capacity()) else {
            return self.reduce_capacity(self.capacity() - capacity);
        };
        let cost = get_slot_cost(self.class, added_count);
        let is_initial =
            capacity <= INITIAL_SLOT_COUNT && self.class.size() <= Class::MAX_TINY_SIZE;
        let headroom = if is_initial { 0 } else { *self.reserved_bytes + cost };
        if added_count == 0 || !self.budget.try_reserve(cost, headroom) {
            return;
        }
        *self.reserved_bytes += cost;
        self.state.capacity = capacity as u16;
        if capacity < self.state.slot_count.into() {
            self.compact_storage();
        } else if self.replace_storage().is_none() {
            self.reduce_capacity(added_count);
        }
    }

    fn replace_storage(&mut self) -> Option<()> {
        let slot_count = (self.capacity() + 1).next_power_of_two().max(MIN_STORAGE_SLOTS);
        let new = self.context.allocate_metadata(slot_count * size_of::<Slot>())?.cast::<Slot>();
        let (old, blocks) = (NonNull::new(self.state.storage), self.get_slots(0, self.len()));
        (self.state.storage, self.state.slot_count) = (new.as_ptr(), slot_count as u16);
        self.set_blocks(blocks);
        self.bin.divisor.set(self.class.layout().divisor);
        if let Some(old) = old {
            // SAFETY: `old` came from `allocate_metadata`, and `open_bin` runs before the next fast
            // path.
            unsafe { self.context.free_metadata(old.cast()) };
        }
        Some(())
    }

    fn reduce_capacity(&mut self, blocks: usize) {
        if blocks > 0 {
            self.state.capacity -= blocks as u16;
            *self.reserved_bytes -= get_slot_cost(self.class, blocks);
            self.budget.release(get_slot_cost(self.class, blocks));
        }
    }

    /// Flushes the oldest `count` blocks and returns `count`. The caller updates the bin's bounds.
    fn flush_oldest(&mut self, count: usize) -> usize {
        if count > 0 {
            // SAFETY: each block was freed with this class, and advancing `first_slot` removes it.
            unsafe { self.context.flush(self.class, self.get_slots(0, count)) };
            self.state.first_slot += count as u16;
        }
        count
    }

    fn compact_storage(&mut self) {
        if !self.state.storage.is_null() {
            self.set_blocks(self.get_slots(0, self.len()));
        }
    }

    /// Copies `blocks` to the start of the storage. If they overlap it, they are at higher addresses.
    fn set_blocks(&mut self, blocks: &[Slot]) {
        self.state.first_slot = 1;
        if blocks.as_ptr() != self.get_slot(0) {
            for (to, from) in self.get_slots(0, blocks.len()).iter().zip(blocks) {
                to.store(from.load(Relaxed), Relaxed);
            }
        }
        self.bin.top.store(self.get_slot(blocks.len()), Relaxed);
    }

    /// Lets the fast paths push up to `capacity`, and pop all but the oldest `low_water_count` blocks.
    fn open_bin(&self, low_water_count: usize) {
        self.bin.top.store(self.get_slot(self.len()), Relaxed);
        if let Some(top) = self.get_slots(0, self.len()).last() {
            self.bin.newest.set(top.load(Relaxed));
        }
        self.bin.low_water_address.store(self.get_slot(low_water_count).addr() as u32, Relaxed);
        self.bin.end.store(self.get_slot(self.capacity()).addr() as u32, Relaxed);
    }

    fn is_closed(&self) -> bool {
        self.bin.low_water_address.load(Relaxed) == CLOSED
    }

    /// Returns the number of oldest blocks that no pop has reached since the last collection.
    fn get_low_water_count(&self) -> usize {
        let address = self.bin.low_water_address.load(Relaxed);
        if address == CLOSED { self.len() } else { self.get_slot_index(address).min(self.len()) }
    }

    fn len(&self) -> usize {
        self.get_slot_index(self.bin.top.load(Acquire).addr() as u32)
    }

    /// Clamps to 0, because a failing `pop` briefly leaves `top` one below `first_slot`.
    fn get_slot_index(&self, slot: u32) -> usize {
        (slot.wrapping_sub(self.get_slot(0).addr() as u32) as i32).max(0) as usize
            / size_of::<Slot>()
    }

    fn capacity(&self) -> usize {
        self.state.capacity.into()
    }

    fn get_max_capacity(&self, (blocks, bytes): CapacityLimit) -> usize {
        blocks.min((bytes as u32 / self.class.size() as u32) as usize)
    }

    fn get_slot(&self, index: usize) -> *mut Slot {
        self.state.storage.wrapping_add(usize::from(self.state.first_slot) + index)
    }

    /// The slice is valid only until the storage is freed.
    fn get_slots(&self, index: usize, count: usize) -> &'a [Slot] {
        if count == 0 {
            return &[];
        }
        // SAFETY: all callers keep `index + count` within the storage, and any bits are a valid `Slot`.
        unsafe { core::slice::from_raw_parts(self.get_slot(index), count) }
    }
}
