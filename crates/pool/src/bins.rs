//! The fast paths: one thread's stack of free blocks for each class.
//!
//! Only the owner thread writes `top`. Another thread may close a bin, and flush its blocks after
//! `MIN_COLLECTION_INTERVAL_MS`, which exceeds store propagation time, so the fast paths need no memory
//! barrier. `pop` decrements `top` before it loads `low_water_address`: wherever it is preempted,
//! either the collector no longer sees its block, or it finds the bin closed on resuming.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence};

use crate::Block;
use crate::arena::SlabOffset;
use crate::class::{Class, Divisor};
use crate::meter::Meter;
use crate::slab::Slot;

const RECENT_INDEX_BITS: u32 = 9;
/// Chosen so that two blocks of a class within 20 block sizes of each other never collide.
const RECENT_HASH_MULTIPLIER: u32 = 0x1027_c4d1;

/// Invariant: slots in `low_water_address..top` hold blocks, the slot below them is readable, and
/// `top..end` is this bin's storage. A zeroed bin is both empty and full.
#[repr(C, align(32))]
pub(crate) struct Bin {
    /// `push` stores it with Release; a collector loads it with Acquire.
    pub top: AtomicPtr<Slot>,
    /// This and `end` are the low 32 bits of slot addresses. All metadata shares the high 32 bits.
    pub low_water_address: AtomicU32,
    pub end: AtomicU32,
    /// A copy of `top[-1]`, which `pop` verifies. The CPU can use it speculatively, which removes two
    /// dependent loads from a free followed by an allocation.
    pub newest: Cell<*mut u8>,
    pub divisor: Cell<Divisor>,
}

/// Only the owner thread accesses the `Cell` fields. Zero-initialized.
#[repr(C)]
pub struct Bins {
    pub(crate) bins: [Bin; Class::COUNT],
    /// Pops left until one fails, which makes a busy thread run maintenance regularly.
    pub countdown: Cell<i32>,
    /// Thread-local storage for the heap profiler. The pool never reads it.
    pub sampler_state: [Cell<u64>; 3],
    pub(crate) meter: Meter,
    /// A direct-mapped table of the low 32 bits of addresses freed and not yet reallocated.
    recent_frees: [Cell<u32>; 1 << RECENT_INDEX_BITS],
}

impl Bins {
    /// Pops the newest block of `class`, or returns `None` if the slow path is needed.
    #[inline(always)]
    pub fn pop(&self, class: Class) -> Option<Block> {
        self.countdown.set(self.countdown.get() - 1);
        if self.countdown.get() < 0 { None } else { self.pop_uncounted(class) }
    }

    #[inline(always)]
    pub(crate) fn pop_uncounted(&self, class: Class) -> Option<Block> {
        let bin = self.get_bin(class.index());
        let top = bin.top.load(Relaxed);
        bin.top.store(top.wrapping_sub(1), Relaxed);
        compiler_fence(SeqCst);
        let newest = bin.newest.get();
        // SAFETY: called only if `top > low_water_address`, so `top[-1]` is in the storage.
        let matches_top_slot =
            || unsafe { (*top.sub(1)).load(Relaxed) } == hide_from_optimizer(newest);
        if top.addr() as u32 <= bin.low_water_address.load(Relaxed) || !matches_top_slot() {
            core::hint::cold_path();
            bin.top.store(top, Relaxed);
            return None;
        }
        // SAFETY: `newest` equals `top[-1]`, a non-null block, and `top[-2]` is readable (see `Bin`).
        let (block, next) = unsafe { (Block::new_unchecked(newest), (*top.sub(2)).load(Relaxed)) };
        bin.newest.set(next);
        self.remove_recent_free(block);
        prefetch_for_writing(next);
        Some(block)
    }

    /// Pushes `block`. Returns `false`, for the slow path, if the bin is full, if no block starts at
    /// `slab_offset`, or if the address is in `recent_frees`.
    ///
    /// # Safety
    /// `slab_offset` is this pool's lookup of `block`, and `block` is not used after this call.
    #[inline(always)]
    pub unsafe fn push(&self, block: Block, slab_offset: SlabOffset) -> bool {
        let bin = self.get_bin(slab_offset.class.index());
        let top = bin.top.load(Relaxed);
        let has_capacity = (top.addr() as u32) < bin.end.load(Relaxed);
        if !has_capacity
            || !bin.divisor.get().is_block_start(slab_offset.offset)
            || self.is_recent_free(block)
        {
            return false;
        }
        // SAFETY: `top` is `bin.top`, and `top < end`.
        unsafe { self.push_at(bin, top, block) };
        true
    }

    /// # Safety
    /// `top` is the value of `bin.top`, and points to a slot in the bin's storage.
    #[inline(always)]
    pub(crate) unsafe fn push_at(&self, bin: &Bin, top: *mut Slot, block: Block) {
        self.insert_recent_free(block);
        // SAFETY: `top` points to a slot in the bin's storage.
        unsafe { (*top).store(block.as_ptr(), Relaxed) };
        bin.newest.set(block.as_ptr());
        bin.top.store(top.wrapping_add(1), Release);
    }

    /// `true` indicates a double free, unless another thread has reallocated the block since.
    #[inline(always)]
    pub(crate) fn is_recent_free(&self, block: Block) -> bool {
        self.get_recent_free_entry(block).get() == block.addr().get() as u32
    }

    #[inline(always)]
    pub(crate) fn insert_recent_free(&self, block: Block) {
        self.get_recent_free_entry(block).set(block.addr().get() as u32);
    }

    #[inline(always)]
    pub(crate) fn remove_recent_free(&self, block: Block) {
        self.get_recent_free_entry(block).set(0);
    }

    pub(crate) fn clear_recent_frees(&self) {
        self.recent_frees.iter().for_each(|entry| entry.set(0));
    }

    /// Makes the compiler compute the bin's address once, rather than once per field.
    #[inline(always)]
    fn get_bin(&self, index: usize) -> &Bin {
        // SAFETY: `hide_from_optimizer` returns its argument, which is a valid reference.
        unsafe { &*hide_from_optimizer(core::ptr::from_ref(&self.bins[index]).cast_mut()) }
    }

    #[inline(always)]
    fn get_recent_free_entry(&self, block: Block) -> &Cell<u32> {
        let hash = (block.addr().get() as u32).wrapping_mul(RECENT_HASH_MULTIPLIER);
        &self.recent_frees[(hash >> (u32::BITS - RECENT_INDEX_BITS)) as usize]
    }
}

/// Returns `pointer` unchanged, as a value that the optimizer cannot analyze.
#[inline(always)]
fn hide_from_optimizer<T>(pointer: *mut T) -> *mut T {
    let mut address = pointer.expose_provenance();
    // SAFETY: the assembly is empty.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) address, options(nostack, nomem, pure, preserves_flags));
    }
    core::ptr::with_exposed_provenance_mut(address)
}

/// Programs write to a block right after allocating it, and it may have left the CPU's caches.
#[inline(always)]
fn prefetch_for_writing(block: *mut u8) {
    let address = block.addr();
    // SAFETY: a prefetch has no visible effect, and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
    }
}
