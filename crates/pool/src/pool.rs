//! The public interface: two heaps, the thread caches and their maintenance.

use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::Block;
use crate::arena::{Arena, ArenaKind};
use crate::bins::Bins;
use crate::class::{Class, UNIT_SIZE};
use crate::heap::{Heap, HeapContext, Stripe, Usage};
use crate::large::{to_block, zero_pages};
use crate::maintenance::Maintenance;
use crate::meter::Meter;
use crate::os::Os;
use crate::pages::Footprint;
use crate::purge::PurgePolicy;
use crate::registry::{Registry, ThreadEntry};
use crate::time::Time;

const METADATA_DISTANCE: usize = 2 << 30;
const MAX_METADATA_BYTES: usize = ArenaKind::Metadata.max_bytes();

/// Identifies the calling thread.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    /// Its entry in this pool's registry, if it has a cache.
    pub thread_entry: Option<&'static ThreadEntry>,
    pub stripe: Stripe,
}

impl Caller {
    #[inline(always)]
    pub fn bins(self) -> Option<&'static Bins> {
        self.thread_entry.map(ThreadEntry::bins)
    }
}

#[repr(C)]
pub struct Pool<O> {
    pub(crate) block_heap: Heap<O>,
    pub(crate) metadata_heap: Heap<O>,
    maintenance: Maintenance,
    pub(crate) registry: Registry,
}

impl<O: Os> Pool<O> {
    /// Creates a pool that owns no address, and fails every allocation, until it is opened.
    pub const fn new(os: O) -> Self {
        let (block_heap, metadata_heap) =
            (Heap::new(os, ArenaKind::Blocks), Heap::new(os, ArenaKind::Metadata));
        // SAFETY: `Maintenance` contains only atomic integers, for which zero is valid.
        let maintenance = unsafe { core::mem::zeroed() };
        Self { block_heap, metadata_heap, maintenance, registry: Registry::new() }
    }

    /// Places the block arena at `base`, a multiple of 2 MiB. Blocks use up to 64 GiB of address space
    /// above it, and metadata under 4 GiB below. After a failure, another `base` may be tried.
    ///
    /// # Safety
    /// The pool is not open yet, and is not dropped while a block or cache is in use.
    pub unsafe fn open(&self, base: usize) -> bool {
        // Bins compare the low 32 bits of addresses, so metadata must not cross a multiple of 4 GiB.
        let metadata_base =
            base.checked_sub(METADATA_DISTANCE).map(|start| start - start % MAX_METADATA_BYTES);
        let is_open = metadata_base.is_some_and(|start| self.metadata_heap.pages.arena.open(start))
            && self.arena().open(base);
        if is_open {
            self.heaps().iter().for_each(|heap| heap.pages.map_initial_range());
        }
        is_open
    }

    /// The block heap's arena, which decides whether an address belongs to the pool.
    #[inline(always)]
    pub fn arena(&self) -> &Arena<O> {
        &self.block_heap.pages.arena
    }

    /// Returns the size of the block that starts at `address`, 0 if none does, or `None` if the address
    /// is outside the pool. Any address is allowed.
    #[inline]
    pub fn block_size_at(&self, address: usize) -> Option<usize> {
        let class = self.arena().slab_offset_of(address)?.block_class();
        Some(class.map_or_else(
            || self.get_large_block(address).map_or(0, |block| block.len()),
            Class::size,
        ))
    }

    /// Returns the addresses of the large block that starts at `address`. Any address is allowed.
    #[inline]
    pub fn get_large_block(&self, address: usize) -> Option<Range<usize>> {
        self.arena().find_large_block(address).filter(|block| block.start == address)
    }

    /// Returns a block and whether it is known to be zeroed, or `None` if the arena cannot grow now.
    pub fn allocate(&self, class: Class, caller: Caller) -> Option<(Block, bool)> {
        self.run_with_maintenance(caller, |context| {
            if let Some(block) = caller.bins().and_then(|bins| bins.pop_uncounted(class)) {
                return Some((block, false));
            }
            match caller.thread_entry.and_then(ThreadEntry::lock).as_deref_mut() {
                Some(Some(cache)) => {
                    cache.get_bin(class, context, &self.registry.budgets).allocate()
                }
                _ => context.allocate_block(class),
            }
        })
    }

    /// Allocates a large block: a run of units that may cross chunks, so `Config::segment_size` does not
    /// hold for it. `size` is below 4 GiB, and so is `alignment`, which is a power of two.
    #[inline]
    pub fn allocate_large(
        &self,
        size: usize,
        alignment: usize,
        zeroed: bool,
        caller: Caller,
    ) -> Option<Block> {
        let size = size.max(1).next_multiple_of(UNIT_SIZE);
        match self.block_heap.swap_cached_block(None) {
            Some(block) if block.len() == size && block.start & (alignment - 1) == 0 => {
                if let Some(bins) = caller.bins() {
                    bins.meter.record_allocation(size);
                    bins.countdown.update(|countdown| countdown - 1);
                    if bins.countdown.get() < 0 {
                        self.run_with_maintenance(caller, |_| ());
                    }
                }
                let block = to_block(block.start)?;
                if zeroed {
                    // SAFETY: we own the cached block, whose address and size are multiples of a unit.
                    unsafe { zero_pages(block.as_ptr(), size) };
                }
                Some(block)
            }
            cached => self.run_with_maintenance(caller, |context| {
                cached.into_iter().for_each(|block| context.free_large(block));
                context.allocate_large(size, alignment, zeroed)
            }),
        }
    }

    /// Resizes the large block at `block` in place to `size`, below 4 GiB. Returns whether it could.
    ///
    /// # Safety
    /// The caller owns the block, and uses no more than `size` bytes of it if the result is `true`.
    pub unsafe fn resize_large(&self, block: Block, size: usize, caller: Caller) -> bool {
        let size = size.max(1).next_multiple_of(UNIT_SIZE);
        let block = self.get_large_block(block.addr().get());
        block.is_some_and(|block| {
            self.run_with_maintenance(caller, |context| context.resize_large(block, size))
        })
    }

    /// Frees `block`, and aborts if it detects a double or invalid free.
    ///
    /// # Safety
    /// `block` is an address in the pool, and is not used after this call.
    pub unsafe fn free(&self, block: Block, caller: Caller) {
        if let Some(block) = self.get_large_block(block.addr().get()) {
            return self.free_large(block, caller);
        }
        let class = self.block_heap.check_free(block);
        // SAFETY: `check_free` found a block of `class`, which is not used again.
        self.run_with_maintenance(caller, |context| unsafe {
            match caller.thread_entry.and_then(ThreadEntry::lock).as_deref_mut() {
                Some(Some(cache)) => {
                    cache.get_bin(class, context, &self.registry.budgets).free(block)
                }
                _ => context.free_block(class, block),
            }
        });
    }

    /// [`Self::free`] for a call that has interrupted another. It uses no cache and no system call.
    ///
    /// # Safety
    /// `block` is an address in the pool, and is not used after this call.
    pub unsafe fn free_reentrant(&self, block: Block) {
        self.run(Caller::default(), |context| match self.get_large_block(block.addr().get()) {
            Some(block) => self
                .block_heap
                .swap_cached_block(to_block(block.start))
                .into_iter()
                .for_each(|block| context.free_large(block)),
            // SAFETY: `check_free` returns the class of `block`, which is not used again.
            None => unsafe { context.free_block(self.block_heap.check_free(block), block) },
        });
    }

    /// Runs maintenance from a call that another allocator has served, growing its heap by `added_bytes`.
    pub fn tick(&self, added_bytes: usize, caller: Caller) {
        self.run_with_maintenance(caller, |context| {
            self.maintenance.record_external_growth(context, added_bytes)
        });
    }

    /// Records that one of the program's large blocks in another allocator has changed its size. The pool
    /// releases idle pages early if those blocks would otherwise raise the process's peak.
    pub fn resize_external_block(&self, old_size: usize, size: usize) {
        self.maintenance.external_bytes.fetch_add(size.wrapping_sub(old_size), Relaxed);
    }

    /// Removes a freed external block of `size` from the recorded peak, as it may never have been touched.
    pub fn lower_peak(&self, size: usize) {
        self.maintenance.process_peak.update(Relaxed, Relaxed, |peak| peak.saturating_sub(size));
    }

    pub fn retained_bytes(&self) -> usize {
        self.maintenance.scan.retained_bytes.load(Relaxed)
    }

    /// Makes the calling thread advance a scan that no other has for 2 s, however little it allocates.
    pub fn set_main_thread(&self, caller: Caller) {
        caller.bins().inspect(|bins| bins.meter.is_main_thread.set(true));
    }

    /// Keeps up to `bytes` of idle pages, whatever their age, until [`Self::release_all`].
    pub fn set_retained_bytes(&self, bytes: usize) {
        self.maintenance.scan.retained_bytes.store(bytes, Relaxed);
    }

    /// Gives the calling thread a cache, or returns `None` if out of memory.
    ///
    /// # Safety
    /// `thread_id` is non-zero, and unique among live threads.
    pub unsafe fn register_thread(
        &self,
        thread_id: usize,
        stripe: Stripe,
    ) -> Option<&'static ThreadEntry> {
        // SAFETY: `thread_id` is non-zero, and unique among live threads.
        self.run(Caller { thread_entry: None, stripe }, |context| unsafe {
            self.registry.register_thread(thread_id, context)
        })
    }

    /// Flushes and frees the calling thread's cache.
    ///
    /// # Safety
    /// The thread does not use `caller.thread_entry` or its bins after this call.
    pub unsafe fn unregister_thread(&self, caller: Caller) {
        self.run_with_maintenance(Caller { thread_entry: None, ..caller }, |context| {
            // SAFETY: `entry` is this thread's, and its bins are not used again.
            caller
                .thread_entry
                .inspect(|entry| unsafe { entry.unregister(context, &self.registry.budgets) });
        });
    }

    /// Flushes all blocks in the calling thread's cache.
    pub fn empty_cache(&self, caller: Caller) {
        if let Some(Some(cache)) = caller.thread_entry.and_then(ThreadEntry::lock).as_deref_mut() {
            self.run(caller, |context| cache.drain(context, &self.registry.budgets));
        }
    }

    /// Releases every page that holds no live block and none in a thread's cache. Returns their size.
    pub fn release_all(&self) -> usize {
        let large_blocks = &self.block_heap.pages.footprint.released_by_class[0];
        let get_total = || self.released_bytes(None) + large_blocks.load(Relaxed);
        let before = get_total();
        self.run(Caller::default(), |context| {
            context.flush_cached_block();
            context.purge_all(PurgePolicy::All);
        });
        (get_total() - before) as usize
    }

    /// Unmaps free chunks, or only clean ones unless `includes_dirty`. Returns whether there were any.
    pub fn shrink(&self, includes_dirty: bool) -> bool {
        self.run(Caller::default(), |context| context.flush_cached_block());
        self.block_heap.pages.shrink(|chunk| includes_dirty || chunk.dirty.load(Relaxed) == 0)
    }

    /// Resets the arenas' growth locks in the child of a `fork`, where their holders no longer exist.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn reset_after_fork(&self) {
        // SAFETY: the process has no other thread.
        self.heaps().iter().for_each(|heap| unsafe { heap.pages.arena.reset_after_fork() });
    }

    pub fn usage(&self) -> Usage {
        self.block_heap.usage()
    }

    /// Returns the size of the program's live blocks, large ones included. It visits every cache.
    pub fn count_live_bytes(&self) -> usize {
        let large_block =
            self.arena().find_large_block(self.block_heap.cached_block.load(Relaxed).addr());
        let cached_bytes =
            self.run(Caller::default(), |context| self.registry.get_cached_bytes(context));
        self.block_heap
            .get_held_bytes()
            .saturating_sub(cached_bytes + large_block.map_or(0, |block| block.len()))
    }

    /// An upper bound of the memory of all blocks and idle pages, which counts large blocks in full.
    pub fn committed_bytes(&self) -> usize {
        self.block_heap.get_committed_bytes()
    }

    /// Includes metadata and side tables, and omits large blocks, whose pages may be untouched.
    pub fn resident_bytes(&self) -> usize {
        self.sum_footprints(|footprint| &footprint.resident) + self.side_table_bytes()
    }

    pub fn peak_resident_bytes(&self) -> usize {
        self.sum_footprints(|footprint| &footprint.peak) + self.side_table_bytes()
    }

    /// The size of the pages that are advised but not discarded.
    pub fn advised_bytes(&self) -> usize {
        self.sum_footprints(|footprint| &footprint.advised)
    }

    /// The cumulative bytes released from `class`, or from all classes if it is `None`.
    pub fn released_bytes(&self, class: Option<Class>) -> u64 {
        let footprint = &self.block_heap.pages.footprint;
        class
            .map_or(&footprint.released, |class| &footprint.released_by_class[class.index()])
            .load(Relaxed)
    }

    /// The number of allocations that failed while another thread held a growth lock.
    pub fn contended_allocations(&self) -> u64 {
        self.heaps().iter().map(|heap| heap.pages.contended_count.load(Relaxed)).sum()
    }

    #[inline]
    fn free_large(&self, block: Range<usize>, caller: Caller) {
        let size = block.len();
        match (self.block_heap.swap_cached_block(to_block(block.start)), caller.bins()) {
            // No page is vacated yet. Counting one would make a later, unrelated call pay for it.
            (None, Some(bins)) => bins.meter.record_cached_free(size),
            (evicted, _) => self.run_with_maintenance(caller, |context| {
                context.meter.record_free(size);
                if let Some(evicted) = evicted {
                    context.meter.record_vacated(evicted.len());
                    context.free_large(evicted);
                }
            }),
        }
    }

    #[inline(always)]
    fn run_with_maintenance<R>(
        &self,
        caller: Caller,
        operation: impl FnOnce(HeapContext<'_, O>) -> R,
    ) -> R {
        self.run(caller, |context| {
            let result = operation(context);
            self.maintenance.run(
                context,
                &self.registry,
                caller.bins().map(|bins| &bins.countdown),
            );
            result
        })
    }

    /// A thread without a cache gets a meter that lasts for this call.
    #[inline(always)]
    fn run<R>(&self, caller: Caller, operation: impl FnOnce(HeapContext<'_, O>) -> R) -> R {
        let mut temporary_meter = None;
        let meter = caller
            .bins()
            .map_or_else(|| &*temporary_meter.insert(Meter::default()), |bins| &bins.meter);
        let (heap, metadata_heap, now) =
            (&self.block_heap, &self.metadata_heap, Time::now(self.arena().os));
        operation(HeapContext { heap, metadata_heap, stripe: caller.stripe, meter, now })
    }

    fn heaps(&self) -> [&Heap<O>; 2] {
        [&self.block_heap, &self.metadata_heap]
    }

    fn sum_footprints(&self, get_counter: fn(&Footprint) -> &AtomicUsize) -> usize {
        self.heaps().iter().map(|heap| get_counter(&heap.pages.footprint).load(Relaxed)).sum()
    }

    fn side_table_bytes(&self) -> usize {
        self.heaps().iter().map(|heap| heap.pages.arena.table_bytes()).sum()
    }
}
