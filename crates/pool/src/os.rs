//! The pool's interface to the operating system.

use core::fmt;

pub const HUGE_PAGE_SIZE: usize = 2 << 20;

/// A handle to the OS. The pool passes it only page-aligned ranges.
///
/// # Safety
/// Memory from `map` is zeroed, writable and exclusive to the pool, and stays mapped until `unmap`. No
/// method changes pages outside the range in its arguments.
pub unsafe trait Os: Copy {
    fn config(self) -> Config;

    /// Maps `bytes` at exactly `start`. Returns `false` if the range is occupied or the call fails.
    fn map(self, start: *mut u8, bytes: usize, mapping: Mapping) -> bool;

    /// # Safety
    /// The range came from `map`, and is not in use.
    unsafe fn unmap(self, start: *mut u8, bytes: usize) -> bool;

    /// Frees the pages immediately. They read as zeros afterwards, and need no `reuse`.
    ///
    /// # Safety
    /// The range came from `map`, and contains no live block.
    unsafe fn discard(self, start: *mut u8, bytes: usize) -> bool;

    /// Lets the OS reclaim the pages under memory pressure. Until then they keep their contents.
    ///
    /// # Safety
    /// The range came from `map`, and contains no live block.
    unsafe fn advise_free(self, start: *mut u8, bytes: usize) -> bool;

    /// Cancels `advise_free`, before the pages are used again.
    fn reuse(self, start: *mut u8, bytes: usize);

    /// Returns whether unused address space is free of cost, so that the arena may grow in large steps.
    fn may_map_ahead(self) -> bool;

    /// Returns whether a resource limit or `mlockall` is known to apply. It makes no system call.
    fn is_address_space_scarce(self) -> bool;

    /// A monotonic clock that is cheap to read, and may lag by any amount.
    fn now_ms(self) -> u64;

    /// The same clock without the lag.
    fn exact_now_ns(self) -> u64 {
        self.now_ms() * 1_000_000
    }

    /// Reports `error` and terminates the process.
    fn abort_with_error(self, error: HeapError) -> !;
}

/// OS capabilities and user settings. Every size is a power of two.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// From 4 to 64 KiB.
    pub page_size: usize,
    /// The size and alignment that [`Os::discard`] needs, from a page to a chunk; `None` if
    /// unsupported.
    pub discard_size: Option<usize>,
    /// No slab crosses a multiple of this, which is from 256 KiB to a chunk.
    pub segment_size: usize,
    pub advice: Advice,
    /// All blocks are backed by huge pages, which must be fully mapped before their first use.
    pub always_huge_pages: bool,
    /// A fixed idle time before release, which replaces the adaptive policy.
    pub release_delay_ms: Option<u32>,
    /// Fill free blocks with a pattern, and check it on reuse. Blocks in a cache are not covered.
    pub poison: bool,
}

/// The effect of [`Os::advise_free`] on the process's memory footprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// No effect, so the pool does not call it.
    Ignored,
    /// The pages count until the OS reclaims them.
    Lazy,
    /// The pages stop counting immediately.
    Releases,
}

#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    /// The preceding 64 KiB are the pool's if they are mapped, and that mapping should be extended.
    pub extends: bool,
    /// `false` for metadata and side tables.
    pub holds_blocks: bool,
}

/// Heap misuse by the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeapError {
    pub kind: HeapErrorKind,
    pub address: usize,
    /// The current or last block size at `address`, or 0 if unknown.
    pub block_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapErrorKind {
    DoubleFree,
    /// The address is not the start of a block.
    InvalidFree,
    WriteAfterFree,
}

impl fmt::Display for HeapError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let description = match self.kind {
            HeapErrorKind::DoubleFree => "double free of",
            HeapErrorKind::InvalidFree => "invalid free of",
            HeapErrorKind::WriteAfterFree => "write after free to",
        };
        write!(formatter, "{description} {:#x} (block size {})", self.address, self.block_size)
    }
}
