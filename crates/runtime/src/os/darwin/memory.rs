//! Mapping and releasing pages.
//!
//! `MADV_FREE_REUSABLE` removes pages from the footprint immediately, and `MADV_FREE_REUSE` restores
//! them without a fault. But the advice succeeds with no effect under Rosetta, and on a VM object that
//! `fork`, `vm_copy` or an out-of-line message has made copy-on-write. So a wholly free segment is
//! remapped instead: each has its own VM object, which the kernel frees.

use core::ffi::c_int;

use mach2::kern_return::KERN_SUCCESS;
use mach2::traps::mach_task_self;
use mach2::vm::mach_vm_allocate;
use mach2::vm_statistics::VM_FLAGS_FIXED;
use tinymemmgr_pool::{Advice, CHUNK_SIZE, Class, Config, Mapping};

/// `VM_MAKE_TAG(VM_MEMORY_MALLOC_MEDIUM)`. With a `malloc` tag, `vm_copy` never maps a file's pages into
/// a block, and from macOS 14 it copies out of a block without making the segment copy-on-write.
const VM_TAG: c_int = 12 << 24;
/// `mincore`'s flag for a page that is compressed or swapped out.
const MINCORE_PAGED_OUT: c_int = 0x20;
const MIN_PAGE_SIZE: usize = 4096;

/// A block never spans two segments, since Metal's no-copy buffers must lie in one mapping.
pub fn create_config(page_size: usize, _huge_pages: Option<bool>) -> Config {
    let is_translated = super::process::is_translated();
    let segment_size = if is_translated { Class::MAX_SIZE } else { CHUNK_SIZE };
    Config {
        page_size,
        discard_size: Some(segment_size),
        segment_size,
        advice: if is_translated { Advice::Ignored } else { Advice::Releases },
        always_huge_pages: false,
        release_delay_ms: None,
        poison: false,
    }
}

/// Avoids `mmap`, which ignores its address hint in a process that has guard objects.
pub fn map(start: *mut u8, bytes: usize, _mapping: Mapping, config: Config) -> bool {
    let (mut address, flags) = (start.addr() as u64, VM_FLAGS_FIXED | VM_TAG);
    // SAFETY: without `VM_FLAGS_OVERWRITE`, the call fails if any of the range is mapped.
    let status = unsafe { mach_vm_allocate(mach_task_self(), &mut address, bytes as u64, flags) };
    let is_mapped = status == KERN_SUCCESS;
    if is_mapped && bytes > config.segment_size {
        // SAFETY: the mapping is new and unused. On failure it is merely not split into segments.
        unsafe { discard(start, bytes, config) };
    }
    is_mapped
}

/// # Safety
/// If `flags` has `MAP_FIXED`, the range at `address` is not in use.
pub unsafe fn mmap(address: *mut u8, bytes: usize, flags: c_int) -> *mut u8 {
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANON | flags;
    // SAFETY: only `MAP_FIXED` replaces memory, and then the range is not in use.
    unsafe { libc::mmap(address.cast(), bytes, protection, flags, VM_TAG, 0) }.cast()
}

/// # Safety
/// The range is not in use.
pub unsafe fn unmap(start: *mut u8, bytes: usize) -> bool {
    // SAFETY: the range is not in use.
    unsafe { libc::munmap(start.cast(), bytes) == 0 }
}

/// # Safety
/// The range consists of whole pool segments, and contains no live data.
pub unsafe fn discard(start: *mut u8, bytes: usize, config: Config) -> bool {
    let mut segments =
        (0..bytes).step_by(config.segment_size).map(|offset| start.wrapping_add(offset));
    // SAFETY: each segment is the pool's and has no live data, so `MAP_FIXED` may replace it.
    segments
        .all(|segment| unsafe { mmap(segment, config.segment_size, libc::MAP_FIXED) } == segment)
}

/// Returns whether every page has left the footprint. If not, none of them stays reusable.
///
/// # Safety
/// The range contains no live data.
pub unsafe fn advise_free(start: *mut u8, bytes: usize) -> bool {
    // SAFETY: the range contains no live data, so it may be zeroed.
    let status = unsafe { libc::madvise(start.cast(), bytes, libc::MADV_FREE_REUSABLE) };
    let is_released = status == 0
        && (0..bytes)
            .step_by(CHUNK_SIZE)
            .all(|offset| is_clean(start.wrapping_add(offset), (bytes - offset).min(CHUNK_SIZE)));
    if !is_released {
        reuse(start, bytes);
    }
    is_released
}

/// Returns whether no page of the range, which is at most a chunk, is modified or paged out.
fn is_clean(start: *mut u8, bytes: usize) -> bool {
    let mut page_flags = [0u8; CHUNK_SIZE / MIN_PAGE_SIZE];
    // SAFETY: the kernel writes one byte for each page, and `bytes` is at most `CHUNK_SIZE`.
    let status = unsafe { libc::mincore(start.cast(), bytes, page_flags.as_mut_ptr().cast()) };
    let all_flags = page_flags.into_iter().fold(0, |all, flags| all | c_int::from(flags));
    status == 0 && all_flags & (libc::MINCORE_MODIFIED | MINCORE_PAGED_OUT) == 0
}

pub fn protect(start: *mut u8, bytes: usize, protection: c_int) {
    // SAFETY: `mprotect` changes no contents.
    unsafe { libc::mprotect(start.cast(), bytes, protection) };
}

/// Makes the pages count in the process's footprint again.
pub fn reuse(start: *mut u8, bytes: usize) {
    // SAFETY: `MADV_FREE_REUSE` changes no contents.
    unsafe { libc::madvise(start.cast(), bytes, libc::MADV_FREE_REUSE) };
}

/// Each segment takes a call of its own, so larger steps would save none.
pub fn may_map_ahead() -> bool {
    false
}

/// macOS has no `mlockall`, and programs there seldom limit their address space.
pub fn is_address_space_scarce() -> bool {
    false
}
