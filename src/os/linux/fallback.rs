//! The allocators to which requests are forwarded.

use super::deep_bind;
use super::next::{self, glibc};
use crate::malloc_api::{Fallback, Pointer};
use crate::os::process;

/// The allocator that follows this library in the symbol lookup order.
pub const NEXT: Allocator<false> = Allocator;
/// glibc's allocator, for code that calls it directly.
pub const GLIBC: Allocator<true> = Allocator;

/// Zero-sized, so that the fast paths pass no extra argument.
#[derive(Clone, Copy)]
pub struct Allocator<const IS_GLIBC: bool>;

/// Selects a function of the allocator by the name of its static.
macro_rules! select {
    ($function:ident) => {
        if IS_GLIBC { &glibc::$function } else { &next::$function }
    };
}

impl Allocator<false> {
    pub fn memalign(self, alignment: usize, size: usize) -> Pointer {
        next::MEMALIGN.get()(alignment, size)
    }
}

impl<const IS_GLIBC: bool> Allocator<IS_GLIBC> {
    #[cold]
    #[inline(never)]
    extern "C" fn first_malloc(size: usize) -> Pointer {
        // The settings are unreadable until glibc's initializer has set `environ`. Do not cache the
        // address before then, so that a later call returns here and runs `prepare`.
        if process::get_environment().is_null()
            && let Some(malloc) = select!(MALLOC).resolve_uncached()
        {
            return malloc(size);
        }
        deep_bind::prepare();
        select!(MALLOC).get()(size)
    }
}

impl<const IS_GLIBC: bool> Fallback for Allocator<IS_GLIBC> {
    #[inline(always)]
    fn malloc(self, size: usize) -> Pointer {
        select!(MALLOC).get_cached().unwrap_or(Self::first_malloc)(size)
    }

    fn calloc(self, count: usize, size: usize) -> Pointer {
        select!(CALLOC).get()(count, size)
    }

    unsafe fn realloc(self, pointer: Pointer, size: usize) -> Pointer {
        // SAFETY: `pointer` is null or a live block of this allocator.
        unsafe { select!(REALLOC).get()(pointer, size) }
    }

    unsafe fn free(self, pointer: Pointer) {
        // SAFETY: `pointer` is null or a live block of this allocator, and is not used again.
        unsafe { select!(FREE).get()(pointer) }
    }

    unsafe fn usable_size(self, pointer: Pointer) -> usize {
        // SAFETY: `pointer` is null or a live block of this allocator.
        unsafe { select!(USABLE_SIZE).get()(pointer) }
    }
}
