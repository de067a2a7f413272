//! The platform-independent implementation of the `malloc` API.
//!
//! A request that is too large, unusual or invalid goes to the [`Fallback`] unchanged, so its
//! result and `errno` are the system's. Each fast path tail-calls its slow path, and so has no
//! stack frame.

use core::ffi::{c_int, c_void};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_runtime::{self as runtime, Block, Class, POOL, alloc, forwarded, zero};

pub use alloc::{is_pool_pointer, release_now};

use crate::limits::{self, LIMITS, Limits, MAX_ZEROED_SIZE, get_malloc_alignment};
use crate::profile::{self, SampleDecision};
use crate::telemetry::{counters, record};

pub type Pointer = *mut c_void;

/// Whether `realloc(block, 0)` frees the block and returns null, rather than a block of size 0.
const REALLOC_TO_ZERO_FREES: bool = cfg!(target_os = "linux");
/// The default of the `zero` setting, which determines the order of the fast path's tests.
const ZEROES_BY_DEFAULT: bool = cfg!(target_os = "macos");
const MIN_ALIGNMENT: usize = 16;

/// The allocator that a call would reach without this library. Each method has the contract of the
/// C function of the same name.
pub trait Fallback: Copy {
    fn malloc(self, size: usize) -> Pointer;
    fn calloc(self, count: usize, size: usize) -> Pointer;
    unsafe fn realloc(self, pointer: Pointer, size: usize) -> Pointer;
    unsafe fn free(self, pointer: Pointer);
    unsafe fn usable_size(self, pointer: Pointer) -> usize;
}

/// How an entry point divides requests: the pool serves those within `LIMITS`, and the fallback all
/// others. A [`Fallback`] is itself the route of the interposed entry points.
pub trait Route: Copy {
    const LIMITS: &Limits;

    fn fallback(self) -> impl Fallback;
}

impl<F: Fallback> Route for F {
    const LIMITS: &Limits = &LIMITS;

    #[inline(always)]
    fn fallback(self) -> impl Fallback {
        self
    }
}

/// An allocation that missed the fast path.
pub struct Request {
    pub size: usize,
    /// `None` if the request is for a large block, or must be forwarded.
    pub class: Option<Class>,
    pub zeroed: bool,
    /// Whether the fast path has already tried the thread cache for a tiny block.
    pub has_tried_cache: bool,
}

#[inline(always)]
pub fn malloc<R: Route>(size: usize, route: R) -> Pointer {
    match try_malloc_fast(size, route) {
        Some(block) => block,
        None => malloc_slow(size, route),
    }
}

/// The fast path of [`malloc`].
#[inline(always)]
pub fn try_malloc_fast<R: Route>(size: usize, _route: R) -> Option<Pointer> {
    // No closures here, since their inlining is not guaranteed. The default case is tested first.
    let block = if ZEROES_BY_DEFAULT && let Some(class) = R::LIMITS.zeroed.get_class(size) {
        try_zeroed_fast(class)
    } else if let Some(class) = R::LIMITS.unzeroed.get_class(size) {
        runtime::allocate_cached(class)
    } else if !ZEROES_BY_DEFAULT && let Some(class) = R::LIMITS.zeroed.get_class(size) {
        try_zeroed_fast(class)
    } else if size > Class::MAX_TINY_SIZE {
        runtime::allocate_cached(R::LIMITS.medium.get_class(size)?)
    } else {
        None
    };
    Some(block?.as_ptr().cast())
}

/// The slow path of [`malloc`], for a call in which [`try_malloc_fast`] returned `None`.
#[inline(never)]
pub extern "C" fn malloc_slow<R: Route>(size: usize, route: R) -> Pointer {
    allocate_or_forward(create_request::<R>(size), || {
        allocate_unclassed::<R>(size, MIN_ALIGNMENT, false, || route.fallback().malloc(size))
    })
}

#[inline(always)]
fn create_request<R: Route>(size: usize) -> Request {
    let (class, zeroed) = (R::LIMITS.pooled.get_class(size), R::LIMITS.should_zero(size));
    Request { size, class, zeroed, has_tried_cache: R::LIMITS.tiny.contains(size) }
}

#[inline(always)]
pub fn calloc<R: Route>(count: usize, size: usize, route: R) -> Pointer {
    let class = count.checked_mul(size).and_then(|bytes| R::LIMITS.tiny.get_class(bytes));
    match class.and_then(try_zeroed_fast) {
        Some(block) => block.as_ptr().cast(),
        None => calloc_slow(count, size, route),
    }
}

#[inline(never)]
extern "C" fn calloc_slow<R: Route>(count: usize, size: usize, route: R) -> Pointer {
    let bytes = count.saturating_mul(size);
    allocate_or_forward(Request { zeroed: true, ..create_request::<R>(bytes) }, || {
        allocate_unclassed::<R>(bytes, MIN_ALIGNMENT, true, || route.fallback().calloc(count, size))
    })
}

/// # Safety
/// `pointer` is null or a live block of the pool or of the fallback, and is not used after this call.
#[inline(always)]
pub unsafe fn free<R: Route>(pointer: Pointer, route: R) {
    // SAFETY: `pointer` is null or a live block that is not used again. Only one path frees it.
    unsafe {
        if !alloc::free_cached(pointer) {
            free_slow(pointer, route);
        }
    }
}

#[inline(never)]
unsafe extern "C" fn free_slow<R: Route>(pointer: Pointer, route: R) {
    // SAFETY: `pointer` is not used again. Outside the pool it is a live block of the fallback.
    unsafe {
        if is_pool_pointer(pointer) {
            return free_pooled_slow(pointer);
        }
        counters::record_foreign_free();
        forwarded::record_free(profile::record_free(pointer))
            .into_iter()
            .for_each(limits::raise_mmap_threshold);
        route.fallback().free(pointer);
    }
}

/// # Safety
/// `pointer` is in the pool's address range, and is not used after this call.
#[inline(always)]
unsafe fn free_pooled_slow(pointer: Pointer) {
    // SAFETY: the pool's address range does not contain null.
    let block = unsafe { Block::new_unchecked(pointer.cast()) };
    counters::record_pooled_free(block);
    if profile::is_on() && alloc::get_block_class(pointer).is_none() {
        profile::record_free(pointer);
    }
    // SAFETY: `block` is in the pool's range and is not used again. An invalid block aborts.
    unsafe { runtime::free(block) };
}

#[inline(always)]
fn can_resize_in_place(block_size: usize, size: usize) -> bool {
    alloc::can_resize_in_place(block_size, size, alloc::Waste::OneFifth)
}

/// # Safety
/// As for [`free`], except that the block stays valid if the reallocation fails.
#[inline(always)]
pub unsafe fn realloc<R: Route>(pointer: Pointer, size: usize, route: R) -> Pointer {
    // SAFETY: `pointer` is null or a live block. Each arm gets the kind of block that it requires.
    unsafe {
        match alloc::get_block_class(pointer) {
            Some(class)
                if can_resize_in_place(class.size(), size)
                    && !R::LIMITS.forces_slow_realloc.load(Relaxed) =>
            {
                pointer
            }
            Some(class) => realloc_slow(pointer, size, class, route),
            None if pointer.is_null() => malloc(size, route),
            None => realloc_unclassed(pointer, size, route),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn realloc_slow<R: Route>(
    pointer: Pointer,
    size: usize,
    class: Class,
    route: R,
) -> Pointer {
    // SAFETY: `old` is the live block that `realloc` received, and is not used again.
    let free_old = |old| unsafe { free(old, route) };
    if size == 0 && REALLOC_TO_ZERO_FREES {
        free_old(pointer);
        return null_mut();
    }
    let is_in_place = can_resize_in_place(class.size(), size)
        || size > 0 && R::LIMITS.pooled.get_class(size) == Some(class);
    let new_block = if is_in_place && !R::LIMITS.forces_realloc_move.load(Relaxed) {
        // Each resize of a sampled block is a new sampling decision, so this one must be too.
        let allocate_sample = |decision| {
            let block = forwarded::allocate(size, || route.fallback().malloc(size));
            record_unclassed(block, &create_request::<R>(size), Some(decision))
        };
        profile::decide_sample(size, false).map_or(null_mut(), allocate_sample)
    } else {
        // A block with too much padding would move back at the next call.
        let padded_size = alloc::get_padded_size(class, size);
        let padded_class = R::LIMITS.pooled.get_class(padded_size);
        let is_padded = padded_class.is_some_and(|class| can_resize_in_place(class.size(), size));
        malloc(if is_padded { padded_size } else { size }, route)
    };
    // SAFETY: `pointer` is a live block of `class`, and `new_block` is null or has `size` bytes.
    unsafe { alloc::move_block((pointer, class.size()), (new_block, size), 1, free_old) }
}

/// # Safety
/// `pointer` is a live large block of `old_size` bytes.
#[inline(always)]
unsafe fn realloc_large<R: Route>(
    pointer: Pointer,
    old_size: usize,
    size: usize,
    route: R,
) -> Pointer {
    // SAFETY: `pointer` is a live block, so it is not null. It is freed at most once, and not used again.
    unsafe {
        if size == 0 {
            free(pointer, route);
            return null_mut();
        }
        let resize = || alloc::resize_large(Block::new_unchecked(pointer.cast()), size);
        if can_resize_in_place(old_size, size)
            || R::LIMITS.is_large(size, MIN_ALIGNMENT) && resize()
        {
            let request = Request { size, class: None, zeroed: false, has_tried_cache: false };
            return record_unclassed(
                profile::record_free(pointer),
                &request,
                profile::decide_sample(size, false),
            );
        }
        alloc::move_block((pointer, old_size), (malloc(size, route), size), 1, |old| {
            free(old, route)
        })
    }
}

/// # Safety
/// `pointer` is a live block of the fallback, or an address in the pool that is no block of a class.
#[inline(never)]
unsafe extern "C" fn realloc_unclassed<R: Route>(
    pointer: Pointer,
    size: usize,
    route: R,
) -> Pointer {
    if cfg!(target_os = "linux")
        && let Some(block) = POOL.get_large_block(pointer.addr())
    {
        // SAFETY: a large block starts at `pointer`, and the caller owns it.
        return unsafe { realloc_large(pointer, block.len(), size, route) };
    }
    // SAFETY: a pool address aborts in the first branch, so the fallback gets only its own block.
    unsafe {
        if is_pool_pointer(pointer) {
            // No block starts at `pointer`, so this aborts with an invalid-free message.
            free_pooled_slow(pointer);
        }
        let resize = || route.fallback().realloc(pointer, size);
        let request = Request { zeroed: false, ..create_request::<R>(size) };
        let resized = forwarded::reallocate(profile::record_free(pointer), size, resize);
        record_unclassed(resized, &request, profile::decide_sample(size, false));
        if !resized.is_null() || size == 0 {
            counters::record_foreign_free();
        }
        resized
    }
}

/// Implements `memalign`, `aligned_alloc` and `valloc`. An alignment that is invalid on any
/// platform goes to `original`.
#[inline(always)]
pub fn allocate_aligned<R: Route>(
    alignment: usize,
    size: usize,
    route: R,
    original: impl Fn() -> Pointer,
) -> Pointer {
    try_aligned_fast::<R>(alignment, size)
        .unwrap_or_else(|| allocate_aligned_slow(alignment, size, route, original))
}

#[inline(never)]
extern "C" fn allocate_aligned_slow<R: Route>(
    alignment: usize,
    size: usize,
    _route: R,
    original: impl Fn() -> Pointer,
) -> Pointer {
    let is_pooled =
        R::LIMITS.pooled.contains(size) && R::LIMITS.is_within_max_size(size, alignment);
    let class = get_aligned_class(alignment, size).filter(|_| is_pooled);
    let has_tried_cache = get_tiny_aligned_class::<R>(alignment, size).is_some();
    let request = Request { size, class, zeroed: R::LIMITS.should_zero(size), has_tried_cache };
    allocate_or_forward(request, || allocate_unclassed::<R>(size, alignment, false, original))
}

/// # Safety
/// `output` is valid for writes.
#[inline(always)]
pub unsafe fn posix_memalign<R: Route>(
    output: *mut Pointer,
    alignment: usize,
    size: usize,
    route: R,
    original: impl Fn(*mut Pointer) -> c_int,
) -> c_int {
    // SAFETY: `output` is valid for writes.
    unsafe {
        let Some(block) = try_aligned_fast::<R>(alignment, size) else {
            return posix_memalign_slow(output, alignment, size, route, original);
        };
        output.write(block);
    }
    0
}

#[inline(never)]
unsafe extern "C" fn posix_memalign_slow<R: Route>(
    output: *mut Pointer,
    alignment: usize,
    size: usize,
    route: R,
    original: impl Fn(*mut Pointer) -> c_int,
) -> c_int {
    let status = core::cell::Cell::new(0);
    let block = allocate_aligned_slow(alignment, size, route, || {
        let mut block = null_mut();
        status.set(original(&raw mut block));
        block
    });
    if status.get() == 0 {
        // SAFETY: `posix_memalign` requires `output` to be valid for writes.
        unsafe { output.write(block) };
    }
    status.get()
}

#[inline(always)]
fn try_aligned_fast<R: Route>(alignment: usize, size: usize) -> Option<Pointer> {
    let class = get_tiny_aligned_class::<R>(alignment, size)?;
    let is_unzeroed = R::LIMITS.unzeroed.contains(size);
    let block = if is_unzeroed { runtime::allocate_cached(class) } else { try_zeroed_fast(class) };
    Some(block?.as_ptr().cast())
}

/// Returns the size class if the request qualifies for the fast path.
#[inline(always)]
fn get_tiny_aligned_class<R: Route>(alignment: usize, size: usize) -> Option<Class> {
    get_aligned_class(alignment, size).filter(|class| {
        R::LIMITS.unzeroed.contains(size)
            || R::LIMITS.zeroed.contains(size) && class.size() <= Class::MAX_TINY_SIZE
    })
}

#[inline(always)]
pub fn get_aligned_class(alignment: usize, size: usize) -> Option<Class> {
    limits::is_valid_alignment(alignment)
        .then(|| Class::for_layout(size, alignment.max(get_malloc_alignment(size))))?
}

/// Returns the usable size of a pool block, or the result of the fallback for any other address.
///
/// # Safety
/// `pointer` is in the pool, or is a valid argument of the fallback's `usable_size`.
#[inline(always)]
pub unsafe fn usable_size<R: Route>(pointer: Pointer, route: R) -> usize {
    // SAFETY: `pointer` is not in the pool, so it is a valid argument for the fallback.
    POOL.block_size_at(pointer.addr())
        .unwrap_or_else(|| unsafe { route.fallback().usable_size(pointer) })
}

/// Allocates a block of the request's class, or else calls `forward`, as it does for every sample.
#[inline(always)]
pub fn allocate_or_forward(request: Request, forward: impl FnOnce() -> Pointer) -> Pointer {
    let decision = profile::decide_sample(request.size, request.has_tried_cache);
    let class = request.class.filter(|_| decision.is_none());
    class.and_then(|class| alloc::allocate_with(class, request.zeroed, allocate_slow)).map_or_else(
        || record_unclassed(forward(), &request, decision),
        |block| block.as_ptr().cast(),
    )
}

/// Allocates a large block from the pool, or else calls `original`.
#[inline(always)]
fn allocate_unclassed<R: Route>(
    size: usize,
    alignment: usize,
    zeroed: bool,
    original: impl Fn() -> Pointer,
) -> Pointer {
    let block = R::LIMITS
        .is_large(size, alignment)
        .then(|| alloc::allocate_large(size, alignment, zeroed))
        .flatten();
    block.map_or_else(|| forwarded::allocate(size, original), |block| block.as_ptr().cast())
}

/// Records a large or forwarded block in the counters and the heap profile, and returns it.
#[inline(always)]
fn record_unclassed(
    block: Pointer,
    request: &Request,
    decision: Option<SampleDecision>,
) -> Pointer {
    // libmalloc calls some of its interposed entry points, so it can return a pool block.
    if (counters::is_on() || decision.is_some())
        && !block.is_null()
        && alloc::get_block_class(block).is_none()
    {
        if is_pool_pointer(block) {
            counters::record_large_allocation()
        } else {
            counters::record_forwarded_allocation()
        }
        if let Some(decision) = decision {
            if request.zeroed && request.size <= MAX_ZEROED_SIZE {
                // SAFETY: `block` is new, and has at least `request.size` bytes.
                unsafe { block.write_bytes(0, request.size) };
            }
            decision.record(block, request.size, request.class.is_some());
        }
    }
    block
}

/// Takes a block from the thread cache and zeroes it. `class` must be a tiny class.
#[inline(always)]
fn try_zeroed_fast(class: Class) -> Option<Block> {
    let block = runtime::allocate_cached(class)?;
    // SAFETY: `block` is unshared and has `class.tiny_size()` bytes, since `class` is tiny.
    unsafe { zero::fill(block, class.tiny_size()) };
    Some(block)
}

#[inline(always)]
fn allocate_slow(class: Class) -> Option<(Block, bool)> {
    let allocated = alloc::allocate(class)?;
    record::record_peak();
    profile::update_heap_size();
    counters::record_pooled_allocation(class);
    Some(allocated)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_power_of_two_alignments_from_pointer_size_are_pooled() {
        let block_size = |alignment| get_aligned_class(alignment, 24).map(Class::size);
        assert_eq!([0, 4, 24].map(block_size), [None; 3]);
        assert_eq!([8, 64, 4096].map(block_size), [32, 64, 4096].map(Some));
    }
}
