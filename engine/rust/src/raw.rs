//! Allocation by size and alignment. Each function returns null if the alignment is not a power of
//! two, if the size overflows, or if memory is exhausted.
//!
//! Each fast path tail-calls its slow path. The slow paths are `extern "C"`, so they cannot unwind
//! and the fast paths need no stack frame.

use core::alloc::Layout;
use core::ptr::null_mut;

use tinymemmgr_runtime::alloc::{self, Waste};
use tinymemmgr_runtime::{self as runtime, Block, Class, POOL};

use crate::init::start_once;
use crate::system;

/// A `size` of 0 returns a unique block.
#[inline(always)]
pub fn allocate(size: usize, alignment: usize) -> *mut u8 {
    match allocate_cached(size, alignment) {
        Some(block) => block.as_ptr(),
        None => allocate_slow(size, alignment),
    }
}

/// The fast path of [`allocate`] alone.
#[inline(always)]
pub fn allocate_cached(size: usize, alignment: usize) -> Option<Block> {
    runtime::allocate_cached(Class::for_nonzero_layout(size, alignment)?)
}

#[cold]
#[inline(never)]
extern "C" fn allocate_slow(size: usize, alignment: usize) -> *mut u8 {
    match Class::for_layout(size, alignment).and_then(allocate_pooled) {
        Some((block, _)) => block.as_ptr(),
        None => create_layout(size, alignment).map_or(null_mut(), system::allocate),
    }
}

#[inline]
pub fn allocate_zeroed(size: usize, alignment: usize) -> *mut u8 {
    match Class::for_layout(size, alignment)
        .and_then(|class| alloc::allocate_with(class, true, allocate_pooled))
    {
        Some(block) => block.as_ptr(),
        None => create_layout(size, alignment).map_or(null_mut(), system::allocate_zeroed),
    }
}

/// # Safety
/// `pointer` is null or a live block of this module or of `malloc`, and is not used again.
#[inline(always)]
pub unsafe fn free(pointer: *mut u8) {
    // SAFETY: `pointer` is null or a live block that is not used again. Only one path frees it.
    unsafe {
        if !alloc::free_cached(pointer.cast()) {
            free_slow(pointer);
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_slow(pointer: *mut u8) {
    // SAFETY: `pointer` is a live block of the pool, whose range excludes null, or of `malloc`.
    unsafe {
        if alloc::is_pool_pointer(pointer.cast()) {
            runtime::free(Block::new_unchecked(pointer));
        } else {
            system::free(pointer);
        }
    }
}

/// Resizes a block, moving it if necessary.
///
/// # Safety
/// As for [`free`], except that the block stays valid if the result is null.
#[inline]
pub unsafe fn resize(pointer: *mut u8, size: usize, alignment: usize) -> *mut u8 {
    let Some(layout) = create_layout(size, alignment) else { return null_mut() };
    let is_aligned = pointer.addr() & (alignment - 1) == 0;
    // SAFETY: `pointer` is null or live, and each `old_size` is the one that its allocator reports.
    unsafe {
        match alloc::get_block_class(pointer.cast()) {
            Some(class)
                if is_aligned && alloc::can_resize_in_place(class.size(), size, Waste::OneHalf) =>
            {
                pointer
            }
            Some(class) => {
                relocate(pointer, class.size(), layout, alloc::get_padded_size(class, size))
            }
            None if pointer.is_null() => allocate(size, alignment),
            // No block starts at `pointer`, so `relocate` aborts when it frees it.
            None if alloc::is_pool_pointer(pointer.cast()) => relocate(pointer, 0, layout, size),
            None if Class::for_layout(size, alignment).is_none()
                && system::is_malloc_aligned(layout) =>
            {
                system::resize(pointer, size)
            }
            None => relocate(pointer, system::usable_size(pointer), layout, size),
        }
    }
}

/// # Safety
/// As for [`resize`], and the block has `old_size` bytes.
#[inline(never)]
unsafe fn relocate(old: *mut u8, old_size: usize, layout: Layout, capacity: usize) -> *mut u8 {
    let new = (allocate(capacity, layout.align()), layout.size());
    // SAFETY: `capacity >= layout.size()`; `old` is live, has `old_size` bytes and is not reused.
    unsafe { alloc::move_block((old, old_size), new, layout.align(), |old| free(old)) }
}

/// Returns the usable size of a block, or 0 for null.
///
/// # Safety
/// `pointer` is null, or a live block of this module or of `malloc`.
pub unsafe fn usable_size(pointer: *const u8) -> usize {
    // SAFETY: `pointer` is not in the pool, so it is null or a live block of `malloc`.
    POOL.block_size_at(pointer.addr()).unwrap_or_else(|| unsafe { system::usable_size(pointer) })
}

/// Every thread cache is empty until the pool has started, so the first allocation reaches this.
#[inline]
fn allocate_pooled(class: Class) -> Option<(Block, bool)> {
    alloc::allocate(class).or_else(|| {
        start_once();
        alloc::allocate(class)
    })
}

#[inline(always)]
fn create_layout(size: usize, alignment: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), alignment).ok()
}
