//! The allocation functions that a workload calls.

use std::ptr;

/// # Safety
/// `allocate` returns null, or `size` writable bytes, aligned for a pointer, that nothing else
/// uses until they are passed to `free`. Any thread may free them.
pub unsafe trait Heap: 'static {
    fn allocate(size: usize) -> *mut u8;

    /// # Safety
    /// `block` came from `allocate(size)` and is not used again.
    #[inline(always)]
    unsafe fn free(block: *mut u8, _size: usize) {
        // SAFETY: a heap that keeps this default allocates from the `malloc` family.
        unsafe { libc::free(block.cast()) }
    }
}

pub struct Malloc;

// SAFETY: `malloc` returns null or `size` exclusive, aligned bytes that any thread may free.
unsafe impl Heap for Malloc {
    #[inline(always)]
    fn allocate(size: usize) -> *mut u8 {
        // SAFETY: the call has no precondition on `size`.
        unsafe { libc::malloc(size).cast() }
    }
}

pub struct Calloc;

// SAFETY: `calloc` returns null or `size` exclusive, aligned bytes that any thread may free.
unsafe impl Heap for Calloc {
    #[inline(always)]
    fn allocate(size: usize) -> *mut u8 {
        // SAFETY: the call has no precondition on `size`.
        unsafe { libc::calloc(1, size).cast() }
    }
}

/// Aligns to 16, 32, 64 or 128 bytes. As with real types, each size has its own alignment.
pub struct Aligned;

// SAFETY: `posix_memalign` stores null or `size` exclusive bytes, aligned to at least 16.
unsafe impl Heap for Aligned {
    #[inline(always)]
    fn allocate(size: usize) -> *mut u8 {
        let mut block = ptr::null_mut();
        // SAFETY: `block` is writable, and stays null on failure.
        unsafe { libc::posix_memalign(&mut block, 16 << (size / 8 % 4), size) };
        block.cast()
    }
}
