//! The tinymemmgr pool for programs that are built with it. Nothing is interposed: blocks of up
//! to 256 KiB come from the pool, and the rest from `malloc`.
//!
//! ```
//! #[global_allocator]
//! static ALLOCATOR: tinymemmgr_alloc::TinyMemMgr = tinymemmgr_alloc::TinyMemMgr;
//!
//! let position = Box::new([0.0_f32; 3]);
//! assert!(tinymemmgr_alloc::owns(&raw const *position));
//! ```

#![no_std]

mod init;
mod no_unload;
pub mod raw;
mod system;

use core::alloc::{GlobalAlloc, Layout};

use tinymemmgr_runtime::{self as runtime, POOL};

/// The allocator to name in `#[global_allocator]`.
#[derive(Clone, Copy, Debug, Default)]
pub struct TinyMemMgr;

// SAFETY: `raw` returns null or a block of the requested size and alignment, and never unwinds.
unsafe impl GlobalAlloc for TinyMemMgr {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        raw::allocate(layout.size(), layout.align())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        raw::allocate_zeroed(layout.size(), layout.align())
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires `pointer` to be a live block of this allocator.
        unsafe { raw::resize(pointer, size, layout.align()) }
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, _layout: Layout) {
        // SAFETY: `GlobalAlloc` requires a live block of this allocator that is not used again.
        unsafe { raw::free(pointer) }
    }
}

/// The pool's statistics. They exclude blocks from the system allocator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Statistics {
    /// Blocks transferred to threads so far. Reuse within a thread cache is not counted.
    pub served_blocks: u64,
    /// Blocks in use or in a thread cache.
    pub held_blocks: u64,
    pub held_bytes: u64,
    /// Resident memory, including metadata.
    pub resident_bytes: u64,
    pub peak_resident_bytes: u64,
    /// Bytes released to the operating system so far.
    pub released_bytes: u64,
}

pub fn statistics() -> Statistics {
    let usage = POOL.usage();
    Statistics {
        served_blocks: usage.served_blocks,
        held_blocks: usage.held_blocks,
        held_bytes: usage.held_bytes,
        resident_bytes: POOL.resident_bytes() as u64,
        peak_resident_bytes: POOL.peak_resident_bytes() as u64,
        released_bytes: POOL.released_bytes(None),
    }
}

/// Whether a pool block starts at `address`, which need not be valid.
pub fn owns<T: ?Sized>(address: *const T) -> bool {
    POOL.block_size_at(address.addr()) > Some(0)
}

/// Flushes the calling thread's cache, releases every idle page, and returns the bytes released.
pub fn release_now() -> usize {
    runtime::alloc::release_now()
}
