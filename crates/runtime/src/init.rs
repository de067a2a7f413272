//! Configures and opens the pool.

use core::ops::Range;

use tinymemmgr_pool::{Config, HUGE_PAGE_SIZE};

use crate::os::system::System;
use crate::thread::{self, CacheMode};
use crate::{POOL, errno, os};

const GIB: usize = 1 << 30;
/// Candidate base addresses. They avoid the low addresses that some JITs need, sanitizer shadow memory,
/// Apple's nano zone and kernels' default mapping areas. The second is for 39-bit addresses.
const BASE_RANGES: [Range<usize>; 2] = [(17 << 10) * GIB..(40 << 10) * GIB, 96 * GIB..256 * GIB];
const ATTEMPTS_PER_RANGE: usize = 3;
const MAX_PAGE_SIZE: usize = 64 << 10;
const MIN_PAGE_SIZE: usize = if cfg!(feature = "release-16k") { 16 << 10 } else { 4 << 10 };
/// The default release delay with huge pages, which an early release would split.
const HUGE_PAGE_DELAY_MS: u32 = 10_000;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub cache_mode: CacheMode,
    /// `None` selects the platform's default.
    pub huge_pages: Option<bool>,
    /// `None` selects the adaptive policy.
    pub release_delay_ms: Option<u32>,
}

impl Options {
    pub const DEFAULT: Self =
        Self { cache_mode: CacheMode::Fast, huge_pages: None, release_delay_ms: None };
}

/// Opens the pool, and returns whether it succeeded. The caller registers the handlers in
/// [`fork`](crate::fork).
///
/// # Safety
/// It is called at most once per process.
pub unsafe fn start(options: Options) -> bool {
    errno::preserve(|| {
        #[cfg(target_os = "linux")]
        os::clock::initialize();
        let config =
            os::memory::create_config(os::page_size().max(MIN_PAGE_SIZE), options.huge_pages);
        let poison = options.cache_mode == CacheMode::Checked;
        let release_delay_ms = match options.release_delay_ms {
            // Releasing a page would erase a write after free before it is detected.
            None if poison => Some(u32::MAX),
            None if config.always_huge_pages => Some(HUGE_PAGE_DELAY_MS),
            configured => configured,
        };
        // SAFETY: `POOL` is never dropped, and `any` stops at the first successful `open`.
        unsafe {
            System::configure(Config { release_delay_ms, poison, ..config });
            config.page_size <= MAX_PAGE_SIZE
                && generate_bases().any(|base| POOL.open(base))
                && thread::enable(options.cache_mode)
        }
    })
}

fn generate_bases() -> impl Iterator<Item = usize> {
    // If the OS provides no entropy, the stack address is still randomized by ASLR.
    let mut seed = 0;
    seed = (&raw const seed).addr();
    os::randomize(&mut seed);
    BASE_RANGES.into_iter().flat_map(move |range| {
        (1..=ATTEMPTS_PER_RANGE).map(move |attempt| {
            let random =
                seed.wrapping_mul(attempt * 2 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
            (range.start + random % range.len()).next_multiple_of(HUGE_PAGE_SIZE)
        })
    })
}
