//! A reference model: it drives a pool, and checks every result against a map of the live blocks.

pub mod fake_os;
pub mod script;

use std::collections::BTreeMap;

use fake_os::{Call, FakeOs, is_filled_with};
use tinymemmgr_pool::{
    Audit, Block, CACHE_BUDGET_BYTES, Caller, Class, Pool, Stripe, ThreadEntry, UNIT_SIZE,
};

pub const THREAD_COUNT: usize = 64;

/// The path by which a call reaches the pool.
#[derive(Clone, Copy, Debug)]
pub enum CallPath {
    /// The cache of one of the [`THREAD_COUNT`].
    Cache(usize),
    NoCache,
    /// A reentrant free, as from a signal handler.
    Signal,
}

/// A live block, filled with `fill_byte`.
pub struct LiveBlock {
    pub block: Block,
    pub size: usize,
    fill_byte: u8,
}

impl LiveBlock {
    pub fn address(&self) -> usize {
        self.block.addr().get()
    }

    fn is_filled_with(&self, value: u8) -> bool {
        // SAFETY: the block is live, and has `size` bytes.
        is_filled_with(unsafe { std::slice::from_raw_parts(self.block.as_ptr(), self.size) }, value)
    }
}

/// One test thread simulates all the program's threads.
pub struct Model<'a> {
    pub pool: Box<Pool<&'a FakeOs>>,
    pub os: &'a FakeOs,
    thread_entries: [Option<&'static ThreadEntry>; THREAD_COUNT],
    /// The size of each live block, by address.
    live_sizes: BTreeMap<usize, usize>,
    next_fill_byte: u8,
    is_open: bool,
}

impl<'a> Model<'a> {
    /// If an injected failure prevents opening the pool, `is_open` is `false`.
    pub fn new(os: &'a FakeOs) -> Self {
        let pool = Box::new(Pool::new(os));
        // SAFETY: the pool is new, and its blocks and caches are used only through the model.
        let is_open = unsafe { pool.open(os.base()) };
        assert!(is_open || os.has_failed(Call::Map));
        Self {
            pool,
            os,
            thread_entries: [None; THREAD_COUNT],
            live_sizes: BTreeMap::new(),
            next_fill_byte: 0,
            is_open,
        }
    }

    /// Returns `None` only after an injected `map` failure. A layout with no class gets a large block.
    pub fn allocate(&mut self, path: CallPath, size: usize, alignment: usize) -> Option<LiveBlock> {
        let (caller, class) = (self.get_caller(path), Class::for_layout(size, alignment));
        let allocated = if let Some(class) = class {
            let cached = caller.bins().and_then(|bins| bins.pop(class));
            cached.map(|block| (block, false)).or_else(|| self.pool.allocate(class, caller))
        } else {
            let zeroed = self.next_fill_byte.is_multiple_of(2);
            self.pool.allocate_large(size, alignment, zeroed, caller).map(|block| (block, zeroed))
        };
        let Some((block, is_zero)) = allocated else {
            assert!(self.os.has_failed(Call::Map), "failed without an OS failure");
            return None;
        };
        let address = block.addr().get();
        let block_size = class.map_or(size.next_multiple_of(UNIT_SIZE), Class::size);
        assert!(block_size >= size && address.is_multiple_of(alignment), "{block:p} of {class:?}");
        let segment = |address| address / self.os.config.segment_size;
        assert!(
            class.is_none() || segment(address) == segment(address + block_size - 1),
            "{block:p} spans segments"
        );
        self.next_fill_byte = self.next_fill_byte.wrapping_add(1);
        let live = LiveBlock { block, size: block_size, fill_byte: self.next_fill_byte };
        assert!(!is_zero || live.is_filled_with(0), "block {block:p} is not zero");
        self.record_and_fill(&live);
        Some(live)
    }

    /// Returns whether `live` is a large block that the pool has resized in place.
    pub fn resize(&mut self, path: CallPath, live: &mut LiveBlock, size: usize) -> bool {
        let (caller, old_size) = (self.get_caller(path), live.size);
        let size = size.next_multiple_of(UNIT_SIZE);
        self.live_sizes.remove(&live.address());
        self.os.unpin(live.address(), old_size);
        self.os.pin(live.address(), size.min(old_size));
        // SAFETY: the block is live, and only `live.size` bytes of it are used.
        let is_resized = unsafe { self.pool.resize_large(live.block, size, caller) };
        self.os.unpin(live.address(), size.min(old_size));
        live.size = size.min(old_size);
        assert!(live.is_filled_with(live.fill_byte), "block {:p} is corrupted", live.block);
        live.size = if is_resized { size } else { old_size };
        self.record_and_fill(live);
        is_resized
    }

    fn record_and_fill(&mut self, live: &LiveBlock) {
        let (block, address, block_size) = (live.block, live.address(), live.size);
        if let Some((other, other_size)) = self.live_sizes.range(..address + block_size).next_back()
        {
            assert!(other + other_size <= address, "block {block:p} overlaps {other:#x}");
        }
        assert_eq!(self.pool.block_size_at(address), Some(block_size));
        assert_eq!(self.pool.block_size_at(address + 1), Some(0));
        self.live_sizes.insert(address, block_size);
        self.os.pin(address, block_size);
        // SAFETY: the block is live, and has `block_size` bytes.
        unsafe { block.write_bytes(live.fill_byte, block_size) };
    }

    pub fn allocate_many(&mut self, path: CallPath, bytes: usize, size: usize) -> Vec<LiveBlock> {
        (0..bytes / size).map(|_| self.allocate(path, size, 16).unwrap()).collect()
    }

    pub fn free(&mut self, path: CallPath, live: LiveBlock) {
        assert!(live.is_filled_with(live.fill_byte), "block {:p} is corrupted", live.block);
        assert_eq!(self.pool.block_size_at(live.address()), Some(live.size));
        self.live_sizes.remove(&live.address());
        self.os.unpin(live.address(), live.size);
        // SAFETY: `live` is consumed, so the block is not used again.
        unsafe { self.free_unchecked(path, live.block) };
    }

    pub fn free_all(&mut self, path: CallPath, blocks: impl IntoIterator<Item = LiveBlock>) {
        blocks.into_iter().for_each(|live| self.free(path, live));
    }

    /// Frees any pool address without updating the model, as a buggy program would.
    ///
    /// # Safety
    /// `block` is not used after this call.
    pub unsafe fn free_unchecked(&mut self, path: CallPath, block: Block) {
        let caller = self.get_caller(path);
        // SAFETY: `slab_offset` is the lookup of `block`, which is not used again.
        unsafe {
            let slab_offset =
                self.pool.arena().slab_offset_for_free(block.addr().get()).expect("foreign block");
            match (path, caller.thread_entry) {
                (_, Some(entry)) if entry.bins().push(block, slab_offset) => {}
                (CallPath::Signal, _) => self.pool.free_reentrant(block),
                _ => self.pool.free(block, caller),
            }
        }
    }

    /// Pops the newest block from the cache of `thread`, without updating the model.
    pub fn pop_unchecked(&mut self, thread: usize, class: Class) -> Option<Block> {
        let caller = self.get_caller(CallPath::Cache(thread));
        self.pool.allocate(class, caller).map(|(block, _)| block)
    }

    /// Simulates `ms` at 50 frames per second, each with `blocks_per_frame` allocate-free pairs.
    pub fn run_frames(&mut self, path: CallPath, ms: u64, blocks_per_frame: usize) {
        for _ in 0..ms / 20 {
            self.os.advance_clock(20);
            for _ in 0..blocks_per_frame {
                self.allocate(path, 16, 16).into_iter().for_each(|live| self.free(path, live));
            }
        }
    }

    pub fn empty_cache(&mut self, thread: usize) {
        let caller = self.get_caller(CallPath::Cache(thread));
        self.pool.empty_cache(caller);
    }

    pub fn unregister_thread(&mut self, thread: usize) {
        if let Some(entry) = self.thread_entries[thread].take() {
            // SAFETY: `take` removed our only reference to the entry.
            unsafe {
                self.pool.unregister_thread(Caller {
                    thread_entry: Some(entry),
                    stripe: Stripe::new(thread),
                })
            };
        }
    }

    /// Simulates a thread that exits without unregistering, and a new one that reuses its id.
    pub fn replace_thread(&mut self, thread: usize) {
        if let Some(old) = self.thread_entries[thread].take() {
            let new = self.get_caller(CallPath::Cache(thread)).thread_entry;
            assert!(new.is_some_and(|new| std::ptr::eq(old, new)), "the entry was not inherited");
        }
    }

    /// The total size of the blocks in thread caches.
    pub fn cached_bytes(&self) -> usize {
        self.pool.usage().held_bytes as usize - self.iter_slab_block_sizes().sum::<usize>()
    }

    pub fn live_bytes(&self) -> usize {
        self.live_sizes.values().sum()
    }

    fn iter_slab_block_sizes(&self) -> impl Iterator<Item = usize> {
        let blocks = self
            .live_sizes
            .iter()
            .filter(|&(&address, _)| self.pool.get_large_block(address).is_none());
        blocks.map(|(_, &size)| size)
    }

    /// Checks the pool's invariants, and compares its counters with the model's and the fake OS's.
    pub fn audit(&self) -> Audit {
        let mut unmatched = self.live_sizes.keys().peekable();
        let audit = self.pool.audit(|allocated| _ = unmatched.next_if_eq(&&allocated));
        assert_eq!(unmatched.next(), None, "a live block is marked free");
        assert_eq!(self.pool.count_live_bytes(), self.live_bytes());
        assert!(
            self.cached_bytes() <= audit.reserved_cache_bytes
                && audit.reserved_cache_bytes <= CACHE_BUDGET_BYTES
        );
        if self.os.config.page_size <= 16 << 10 {
            assert!(audit.committed_bytes >= self.os.touched_bytes(), "committed bytes too low");
        }
        audit
    }

    /// Unregisters all threads and releases all pages, then checks that only live blocks use memory.
    pub fn drain_and_check(&mut self) {
        (0..THREAD_COUNT).for_each(|thread| self.unregister_thread(thread));
        self.pool.release_all();
        let audit = self.audit();
        assert_eq!(
            self.pool.usage().held_blocks,
            self.iter_slab_block_sizes().count() as u64,
            "blocks leaked"
        );
        assert_eq!(audit.reserved_cache_bytes, 0, "cache budget leaked");
        let has_failed = [Call::Discard, Call::Advise].iter().any(|&call| self.os.has_failed(call));
        if self.live_sizes.is_empty() && !has_failed {
            assert_eq!((audit.committed_bytes, self.os.touched_bytes()), (0, 0), "pages leaked");
            assert!(audit.metadata_blocks <= THREAD_COUNT as u64, "metadata leaked");
        }
    }

    pub fn get_caller(&mut self, path: CallPath) -> Caller {
        let CallPath::Cache(thread) = path else { return Caller::default() };
        let stripe = Stripe::new(thread);
        // SAFETY: `thread + 1` is non-zero, and unique to this simulated thread.
        let register = || unsafe { self.pool.register_thread(thread + 1, stripe) };
        self.thread_entries[thread] = self.thread_entries[thread].or_else(register);
        Caller { thread_entry: self.thread_entries[thread], stripe }
    }
}
