//! Mapping and releasing pages.
//!
//! These are raw system calls, as in glibc's own allocator: a library that wraps `mmap` may
//! allocate or lock. Sandboxes allow what glibc's allocator needs, so a program that enters one
//! sees only `mremap`, `mmap`, `munmap` and `MADV_DONTNEED` from then on.

use core::ffi::c_int;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use tinymemmgr_pool::{Advice, CHUNK_SIZE, Config, Mapping};

use super::tunables::read_malloc_tunable;

/// The largest page size. Every area has at least this much mapped.
const REMAP_TAIL_BYTES: usize = 64 << 10;

static IS_SANDBOXED: AtomicBool = AtomicBool::new(false);
static IS_ALL_LOCKED: AtomicBool = AtomicBool::new(false);
/// Whether `RLIMIT_AS` or `RLIMIT_DATA` was finite when the arena last grew.
static IS_LIMITED: AtomicBool = AtomicBool::new(false);
/// Whether the last separate mapping of blocks had `MAP_NORESERVE`.
static WAS_UNRESERVED: AtomicBool = AtomicBool::new(true);

/// Called before the program installs a seccomp filter, which may kill it for advice that glibc does
/// not use. From then on, such advice fails without a system call.
pub fn on_sandbox_entry() {
    IS_SANDBOXED.store(true, SeqCst);
}

pub fn is_sandboxed() -> bool {
    IS_SANDBOXED.load(SeqCst)
}

/// Called before `mlockall`, which makes every mapped page resident.
pub fn on_mlockall() {
    IS_ALL_LOCKED.store(true, Relaxed);
    crate::thread::with_caller(|_| crate::POOL.shrink(crate::POOL.retained_bytes() == 0));
}

pub fn may_map_ahead() -> bool {
    let is_unlimited = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is writable, and no new limit is set.
        unsafe {
            libc::syscall(libc::SYS_prlimit64, 0usize, resource as usize, 0usize, &raw mut limit)
        };
        limit.rlim_cur == libc::RLIM_INFINITY
    };
    !is_sandboxed() && {
        IS_LIMITED
            .store(![libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().all(is_unlimited), Relaxed);
        !is_address_space_scarce()
    }
}

pub fn is_address_space_scarce() -> bool {
    IS_LIMITED.load(Relaxed) || IS_ALL_LOCKED.load(Relaxed)
}

/// `huge_pages` is the user's setting, if any.
pub fn create_config(page_size: usize, huge_pages: Option<bool>) -> Config {
    Config {
        page_size,
        discard_size: Some(page_size),
        segment_size: CHUNK_SIZE,
        advice: Advice::Lazy,
        always_huge_pages: huge_pages
            .unwrap_or_else(|| read_malloc_tunable("hugetlb", None) > Some(0)),
        release_delay_ms: None,
        poison: false,
    }
}

pub fn map(start: *mut u8, bytes: usize, mapping: Mapping, config: Config) -> bool {
    // Extending a mapping in place inherits its advice, and creates no new VMA.
    let tail = start.wrapping_sub(REMAP_TAIL_BYTES);
    // SAFETY: without `MREMAP_MAYMOVE`, `mremap` only extends into unmapped addresses.
    let grow = || unsafe {
        libc::syscall(libc::SYS_mremap, tail, REMAP_TAIL_BYTES, REMAP_TAIL_BYTES + bytes, 0usize)
    };
    if mapping.extends && grow() == tail.addr() as i64 {
        return true;
    }
    // `mremap` can fail on a free range: Valgrind, for one, rejects it at these addresses.
    // Extending or merging a VMA waits for every page fault in it, even in a preempted thread. VMAs
    // with different flags do not merge, so separate mappings alternate in a flag that has no other effect.
    let is_separate = mapping.holds_blocks && !mapping.extends && !is_sandboxed();
    let is_unreserved = is_separate && !WAS_UNRESERVED.load(Relaxed);
    // SAFETY: without `MAP_FIXED`, the address is only a hint.
    let mapped = unsafe { mmap(start, bytes, if is_unreserved { libc::MAP_NORESERVE } else { 0 }) };
    let is_mapped = mapped == start;
    if !is_mapped && mapped != libc::MAP_FAILED.cast() {
        // SAFETY: the mapping is new and unused.
        unsafe { unmap(mapped, bytes) };
    }
    if is_mapped && is_separate {
        WAS_UNRESERVED.store(is_unreserved, Relaxed);
    }
    if is_mapped {
        set_huge_page_advice(start, bytes, mapping.holds_blocks && config.always_huge_pages);
    }
    is_mapped
}

/// Replaces the range with new zeroed pages, which resets its protection, locks and advice.
///
/// # Safety
/// The range is pool memory that is not in use.
pub unsafe fn remap(start: *mut u8, bytes: usize, config: Config) -> bool {
    // SAFETY: the range is pool memory that is not in use, so `MAP_FIXED` may replace it.
    let is_new = unsafe { mmap(start, bytes, libc::MAP_FIXED) } == start;
    set_huge_page_advice(start, bytes, config.always_huge_pages);
    is_new
}

/// Where transparent huge pages are on by default, they would make sparse ranges fully resident.
fn set_huge_page_advice(start: *mut u8, bytes: usize, is_huge: bool) {
    // SAFETY: neither advice changes any contents.
    unsafe {
        advise(start, bytes, if is_huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE })
    };
}

/// # Safety
/// If `flags` has `MAP_FIXED`, the range at `address` is not in use.
pub unsafe fn mmap(address: *mut u8, bytes: usize, flags: c_int) -> *mut u8 {
    let protection = (libc::PROT_READ | libc::PROT_WRITE) as usize;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags) as usize;
    // SAFETY: only `MAP_FIXED` replaces memory, and then the range is not in use.
    let mapped = unsafe {
        libc::syscall(libc::SYS_mmap, address, bytes, protection, flags, -1isize, 0usize)
    };
    core::ptr::with_exposed_provenance_mut(mapped as usize)
}

/// # Safety
/// The range is not in use.
pub unsafe fn unmap(start: *mut u8, bytes: usize) -> bool {
    // SAFETY: the range is not in use.
    unsafe { libc::syscall(libc::SYS_munmap, start, bytes) == 0 }
}

/// # Safety
/// The range contains no live data.
pub unsafe fn discard(start: *mut u8, bytes: usize, _config: Config) -> bool {
    // SAFETY: the range contains no live data, so it may be zeroed.
    unsafe { advise(start, bytes, libc::MADV_DONTNEED) }
}

/// # Safety
/// The range contains no live data.
pub unsafe fn advise_free(start: *mut u8, bytes: usize) -> bool {
    // SAFETY: the range contains no live data, so it may be zeroed.
    unsafe { advise(start, bytes, libc::MADV_FREE) }
}

pub fn protect(start: *mut u8, bytes: usize, protection: c_int) {
    // SAFETY: `mprotect` changes no contents.
    unsafe { libc::syscall(libc::SYS_mprotect, start, bytes, protection as usize) };
}

/// A write to a page cancels `MADV_FREE`, so no call is needed.
pub fn reuse(_start: *mut u8, _bytes: usize) {}

unsafe fn advise(start: *mut u8, bytes: usize, advice: c_int) -> bool {
    let is_allowed = advice == libc::MADV_DONTNEED || !is_sandboxed();
    // SAFETY: callers pass `MADV_DONTNEED` or `MADV_FREE` only for ranges with no live data.
    is_allowed && unsafe { libc::syscall(libc::SYS_madvise, start, bytes, advice as usize) == 0 }
}
