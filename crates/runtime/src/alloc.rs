//! Allocation, resizing and freeing, shared by the injected library and the direct interface.

use core::ffi::c_void;
use core::sync::atomic::Ordering::Relaxed;

use crate::{Block, Class, POOL, thread, zero};

/// Returns whether `pointer` is in the pool's mapped range, even if no block starts there.
#[inline(always)]
pub fn is_pool_pointer(pointer: *mut c_void) -> bool {
    POOL.arena().slab_offset_of(pointer.addr()).is_some()
}

/// Returns the class of the pool block that starts at `pointer`, if there is one.
#[inline(always)]
pub fn get_block_class(pointer: *mut c_void) -> Option<Class> {
    POOL.arena().slab_offset_of(pointer.addr())?.block_class()
}

/// The slow path of allocation. Returns a block and whether it is known to be zeroed, or `None` if the
/// pool is not started or out of memory, or if the call is reentrant.
#[inline(never)]
pub fn allocate(class: Class) -> Option<(Block, bool)> {
    thread::allocate(class)
}

/// Allocates a large block, or returns `None` as [`allocate`] does. `size` is below 4 GiB, and so is
/// `alignment`, which is a power of two.
#[inline(never)]
pub fn allocate_large(size: usize, alignment: usize, zeroed: bool) -> Option<Block> {
    thread::with_cache(|caller| POOL.allocate_large(size, alignment, zeroed, caller))?
}

/// Resizes a large block in place to `size`, which is below 4 GiB, and returns whether it could.
///
/// # Safety
/// The caller owns `block`, and uses no more than `size` bytes of it if the result is `true`.
pub unsafe fn resize_large(block: Block, size: usize) -> bool {
    // Only a free restores the protection of a watched block's pages.
    // SAFETY: the caller owns `block`, and gives up the bytes past `size`.
    !POOL.arena().is_watched(block.addr().get())
        && thread::with_cache(|caller| unsafe { POOL.resize_large(block, size, caller) })
            == Some(true)
}

/// Allocates from the thread's cache, or else by `slow_path`, which ends in [`allocate`]. If `zeroed`,
/// all `class.size()` bytes are zeroed.
#[inline(always)]
pub fn allocate_with(
    class: Class,
    zeroed: bool,
    slow_path: impl FnOnce(Class) -> Option<(Block, bool)>,
) -> Option<Block> {
    let cached = thread::allocate_cached(class).map(|block| (block, false));
    let (block, is_zero) = cached.or_else(|| slow_path(class))?;
    if zeroed && !is_zero {
        // SAFETY: we own `block`, which is 16-byte-aligned if its size is a multiple of 16.
        unsafe { zero::zero_block(block, class.size()) };
    }
    Some(block)
}

/// The fast path of freeing; it accepts null. On `false`, `pointer` may belong to any allocator.
///
/// # Safety
/// If `pointer` is in the pool, it is a live block, and is not used after this call.
#[inline(always)]
pub unsafe fn free_cached(pointer: *mut c_void) -> bool {
    // SAFETY: `pointer` is foreign or a block that is not used again, and null is never in the arena.
    unsafe {
        match POOL.arena().slab_offset_for_free(pointer.addr()) {
            Some(slab_offset) => {
                thread::free_cached(Block::new_unchecked(pointer.cast()), slab_offset)
            }
            None => pointer.is_null(),
        }
    }
}

/// The fraction of a block that a resize may leave unused without moving to a smaller class.
#[derive(Clone, Copy)]
pub enum Waste {
    /// For `realloc`, which programs call to shrink a buffer.
    OneFifth,
    /// The limit that the direct interface documents.
    OneHalf,
}

/// Returns whether `size` is non-zero, fits `block_size`, and leaves less than `waste` of it unused.
#[inline(always)]
pub fn can_resize_in_place(block_size: usize, size: usize, waste: Waste) -> bool {
    let (slack_bytes, used_sixteenths) = match waste {
        Waste::OneFifth => (32, 13),
        Waste::OneHalf => (16, 8),
    };
    size.wrapping_sub(1) < block_size && (size + slack_bytes) * 16 > block_size * used_sixteenths
}

/// Completes a resize: copies `old` to `new`, frees `old` and returns `new`. If `new` is null, `old`
/// stays valid, and is returned if it holds `size` bytes at `alignment`; otherwise null is.
///
/// # Safety
/// `old` is a live block of `old_size` bytes, and `new` is null or has `size` bytes.
#[inline(always)]
pub unsafe fn move_block<T>(
    (old, old_size): (*mut T, usize),
    (new, size): (*mut T, usize),
    alignment: usize,
    free: impl FnOnce(*mut T),
) -> *mut T {
    if new.is_null() {
        return if size <= old_size && old.addr().is_multiple_of(alignment) { old } else { new };
    }
    // SAFETY: both blocks have `min(size, old_size)` bytes. `copy_from` allows overlap, which occurs
    // only if the program had already freed `old`; `free` then detects that.
    unsafe { new.cast::<u8>().copy_from(old.cast(), size.min(old_size)) };
    free(old);
    new
}

/// Returns the size to allocate for a move. A buffer that grows by one class from an odd-indexed class
/// above 1 KiB, where few blocks start, will probably grow again. It skips one class, which halves the
/// number of copies.
#[inline(always)]
pub fn get_padded_size(old: Class, size: usize) -> usize {
    let old = old.to_unpadded();
    let is_growing = old.size() > Class::MAX_TINY_SIZE && old.index() % 2 == 1;
    match Class::for_size(size).filter(|new| is_growing && new.index() == old.index() + 1) {
        Some(new) if new.size() < Class::MAX_SIZE => new.size() + 1,
        _ => size,
    }
}

/// Flushes the thread's cache, releases all idle pages, and returns the bytes released. It also unmaps
/// free chunks, for a process that is short of address space.
pub fn release_now() -> usize {
    let release = |caller| {
        POOL.empty_cache(caller);
        let bytes = POOL.release_all();
        POOL.shrink(true);
        bytes
    };
    thread::with_caller(release).unwrap_or(0)
}

/// Returns the size of the program's live blocks in the pool. It visits every thread's cache.
pub fn count_live_bytes() -> usize {
    thread::with_caller(|_| POOL.count_live_bytes()).unwrap_or(0)
}

/// Returns the number of allocations that failed because of lock contention or reentrancy.
pub fn contended_allocations() -> u64 {
    POOL.contended_allocations() + thread::NESTED_ALLOCATIONS.load(Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resize_is_in_place_within_waste_limit() {
        let is_in_place = |size, waste| can_resize_in_place(1024, size, waste);
        let sizes = [0, 496, 497, 800, 801, 1024, 1025];
        assert_eq!(
            sizes.map(|size| is_in_place(size, Waste::OneHalf)),
            [false, false, true, true, true, true, false]
        );
        assert_eq!(
            sizes.map(|size| is_in_place(size, Waste::OneFifth)),
            [false, false, false, false, true, true, false]
        );
    }

    #[test]
    fn move_block_copies_smaller_size_and_frees_old_block() {
        let (mut old, mut new, mut freed) = ([1u8; 4], [0u8; 4], core::ptr::null_mut());
        let (from, to) = (old.as_mut_ptr(), new.as_mut_ptr());
        // SAFETY: `from` has 4 bytes, and `to` has at least 3.
        let result = unsafe { move_block((from, 4), (to, 3), 1, |block| freed = block) };
        assert_eq!((result, freed, new), (to, from, [1, 1, 1, 0]));
    }

    #[test]
    fn move_block_returns_old_block_if_allocation_fails_and_it_fits() {
        let (old, null) = (core::ptr::without_provenance_mut::<u8>(48), core::ptr::null_mut());
        // SAFETY: `old` is not dereferenced when `new` is null.
        let resize = |size, alignment| unsafe {
            move_block((old, 16), (null, size), alignment, |_| panic!("freed"))
        };
        assert_eq!([resize(16, 16), resize(17, 16), resize(16, 32)], [old, null, null]);
    }
}
