//! The system allocator, for requests that the pool does not serve. Every size is nonzero.

use core::alloc::Layout;
use core::ptr::null_mut;

#[cfg(target_os = "macos")]
use libc::malloc_size;
#[cfg(target_os = "linux")]
use libc::malloc_usable_size as malloc_size;
use tinymemmgr_runtime::{errno, forwarded};

/// The alignment that `malloc` guarantees for a block of at least this size.
const MALLOC_ALIGNMENT: usize = 16;

/// Whether `malloc`, `calloc` and `realloc` guarantee the alignment of `layout`.
#[inline]
pub fn is_malloc_aligned(layout: Layout) -> bool {
    layout.align() <= MALLOC_ALIGNMENT.min(layout.size())
}

pub fn allocate(layout: Layout) -> *mut u8 {
    let request = || {
        if is_malloc_aligned(layout) {
            // SAFETY: `malloc` has no preconditions.
            return unsafe { libc::malloc(layout.size()) };
        }
        let (mut block, alignment) = (null_mut(), layout.align().max(size_of::<usize>()));
        // SAFETY: `block` is writable.
        match unsafe { libc::posix_memalign(&raw mut block, alignment, layout.size()) } {
            0 => block,
            error => {
                errno::set(error);
                null_mut()
            }
        }
    };
    forwarded::allocate(layout.size(), request).cast()
}

pub fn allocate_zeroed(layout: Layout) -> *mut u8 {
    if is_malloc_aligned(layout) {
        // SAFETY: `calloc` has no preconditions.
        let request = || unsafe { libc::calloc(1, layout.size()) };
        return forwarded::allocate(layout.size(), request).cast();
    }
    let block = allocate(layout);
    if !block.is_null() {
        // SAFETY: `block` is unshared and has `layout.size()` bytes.
        unsafe { block.write_bytes(0, layout.size()) };
    }
    block
}

/// # Safety
/// `pointer` is a live block of `malloc`.
pub unsafe fn resize(pointer: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: `pointer` is a live block of `malloc`, and stays live for a retry if `realloc` fails.
    let request = || unsafe { libc::realloc(pointer.cast(), size) };
    forwarded::reallocate(pointer.cast(), size, request).cast()
}

/// # Safety
/// `pointer` is a live block of `malloc`, and is not used after this call.
pub unsafe fn free(pointer: *mut u8) {
    forwarded::record_free(pointer.cast());
    // SAFETY: `pointer` is a live block of `malloc`, and is not used again.
    unsafe { libc::free(pointer.cast()) };
}

/// # Safety
/// `pointer` is null or a live block of `malloc`.
pub unsafe fn usable_size(pointer: *const u8) -> usize {
    // SAFETY: `pointer` is null or a live block of `malloc`.
    unsafe { malloc_size(pointer.cast_mut().cast()) }
}
