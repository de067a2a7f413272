//! A simulated program whose threads share a pool. It panics if a block is allocated twice or
//! corrupted.

use core::cell::Cell;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use tinymemmgr_pool::{Block, Caller, Class, Config, Pool, SlabOffset, Stripe};

use crate::fake_os::FakeOs;

pub const NO_CACHE: Option<Caller> = None;

pub struct Program {
    pub pool: Pool<&'static FakeOs>,
    pub os: Box<FakeOs>,
    live_blocks: RefCell<BTreeSet<Block>>,
}

impl Program {
    pub fn new(config: Config) -> Rc<Self> {
        let os = Box::new(FakeOs::new(config));
        // SAFETY: the boxed `FakeOs` never moves, and is dropped after the pool.
        let pool = Pool::new(unsafe { &*std::ptr::from_ref(&*os) });
        // SAFETY: the pool is new, and each test joins its threads before dropping it.
        assert!(unsafe { pool.open(os.base()) });
        Rc::new(Self { pool, os, live_blocks: RefCell::default() })
    }

    pub fn register_thread(&self, thread: usize) -> Option<Caller> {
        let stripe = Stripe::new(thread);
        // SAFETY: tests give concurrent threads distinct, non-zero ids.
        Some(Caller { thread_entry: unsafe { self.pool.register_thread(thread, stripe) }, stripe })
    }

    pub fn unregister_thread(&self, caller: Option<Caller>) {
        // SAFETY: tests do not use `caller` after unregistering it.
        unsafe { self.pool.unregister_thread(caller.unwrap_or_default()) };
    }

    pub fn allocate(&self, caller: Option<Caller>, size: usize) -> Block {
        let caller = caller.unwrap_or_default();
        self.record_allocation(match Class::for_size(size) {
            Some(class) => {
                let cached = caller.bins().and_then(|bins| bins.pop(class));
                cached.unwrap_or_else(|| self.pool.allocate(class, caller).unwrap().0)
            }
            None => self.pool.allocate_large(size, 16, false, caller).unwrap(),
        })
    }

    pub fn record_allocation(&self, block: Block) -> Block {
        assert!(self.live_blocks.borrow_mut().insert(block), "{block:p} is allocated twice");
        self.os.pin(block.addr().get(), self.pool.block_size_at(block.addr().get()).unwrap());
        first_word(block).set(block.addr().get());
        block
    }

    pub fn free(&self, caller: Option<Caller>, block: Block) {
        let caller = caller.unwrap_or_default();
        // SAFETY: `slab_offset` is the lookup of `block`, and tests free each block once.
        self.free_with(block, |slab_offset| unsafe {
            if !caller.thread_entry.is_some_and(|entry| entry.bins().push(block, slab_offset)) {
                self.pool.free(block, caller);
            }
            true
        });
    }

    /// Passes the block's lookup to `free`. If that returns `false`, frees the block without a cache.
    pub fn free_with(&self, block: Block, free: impl FnOnce(SlabOffset) -> bool) {
        let address = block.addr().get();
        assert_eq!(first_word(block).replace(0), address, "block is corrupted");
        // SAFETY: `block` is live until here, and tests free each block once.
        unsafe {
            let slab_offset =
                self.pool.arena().slab_offset_for_free(address).expect("foreign block");
            self.live_blocks.borrow_mut().remove(&block);
            self.os.unpin(address, self.pool.block_size_at(address).unwrap());
            if !free(slab_offset) {
                self.pool.free(block, Caller::default());
            }
        }
    }

    /// Checks for leaks. All other threads must have finished, and all caches must be destroyed.
    pub fn check_invariants(&self) {
        self.pool.release_all();
        let mut allocated = BTreeSet::new();
        let audit = self.pool.audit(|address| _ = allocated.insert(address));
        let live_blocks = self.live_blocks.borrow();
        assert!(allocated.into_iter().eq(live_blocks.iter().map(|block| block.addr().get())));
        assert!(audit.committed_bytes == 0 || !live_blocks.is_empty(), "pages leaked");
        assert_eq!(audit.reserved_cache_bytes, 0);
    }
}

fn first_word(block: Block) -> &'static Cell<usize> {
    // SAFETY: the block is live and word-aligned, and any bits are a valid `Cell<usize>`.
    unsafe { block.cast().as_ref() }
}
