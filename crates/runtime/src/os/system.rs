//! The pool's [`Os`] trait, implemented with the host's system calls. No call changes `errno`.

use spin::Once;
use tinymemmgr_pool::{Advice, CHUNK_SIZE, Config, HeapError, Mapping, Os};

use crate::os::memory;
use crate::{errno, os, output};

static CONFIG: Once<Config> = Once::new();
/// The configuration before [`System::configure`].
const UNCONFIGURED: Config = Config {
    page_size: 0,
    discard_size: None,
    segment_size: CHUNK_SIZE,
    advice: Advice::Ignored,
    always_huge_pages: false,
    release_delay_ms: None,
    poison: false,
};

#[derive(Clone, Copy)]
pub struct System;

impl System {
    /// Called once, before the pool is opened.
    pub(crate) fn configure(config: Config) {
        CONFIG.call_once(|| config);
    }
}

// SAFETY: `map` creates private anonymous memory and replaces no mapping, and the other methods affect
// only the range in their arguments.
unsafe impl Os for System {
    #[inline(always)]
    fn config(self) -> Config {
        *CONFIG.get().unwrap_or(&UNCONFIGURED)
    }

    fn map(self, start: *mut u8, bytes: usize, mapping: Mapping) -> bool {
        errno::preserve(|| memory::map(start, bytes, mapping, self.config()))
    }

    unsafe fn unmap(self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: `Os::unmap` requires a range from `map` that is not in use.
        errno::preserve(|| unsafe { memory::unmap(start, bytes) })
    }

    unsafe fn discard(self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: `Os::discard` requires a range from `map` with no live block.
        errno::preserve(|| unsafe { memory::discard(start, bytes, self.config()) })
    }

    unsafe fn advise_free(self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: `Os::advise_free` requires a range from `map` with no live block.
        errno::preserve(|| unsafe { memory::advise_free(start, bytes) })
    }

    fn reuse(self, start: *mut u8, bytes: usize) {
        errno::preserve(|| memory::reuse(start, bytes));
    }

    fn may_map_ahead(self) -> bool {
        errno::preserve(memory::may_map_ahead)
    }

    fn is_address_space_scarce(self) -> bool {
        memory::is_address_space_scarce()
    }

    #[inline]
    fn now_ms(self) -> u64 {
        os::now_ms()
    }

    fn exact_now_ns(self) -> u64 {
        os::exact_now_ns()
    }

    fn abort_with_error(self, error: HeapError) -> ! {
        output::abort_with_message(format_args!("{error}"))
    }
}

/// Returns whether a mapping of `bytes` would succeed now.
pub fn can_map(bytes: usize) -> bool {
    // SAFETY: `mmap` without `MAP_FIXED` replaces nothing, and only its result is unmapped.
    errno::preserve(|| unsafe {
        let mapped = memory::mmap(core::ptr::null_mut(), bytes, 0);
        mapped != libc::MAP_FAILED.cast() && memory::unmap(mapped, bytes)
    })
}
