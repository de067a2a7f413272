//! Allocates the workloads' metadata (handle tables, samples) with `mmap`. The allocator under test
//! would otherwise decide its placement and page size, and be charged for its memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

/// Maps each allocation of 1 KiB or more. Smaller ones, such as a thread's handle, go to `malloc`.
pub struct MetadataAllocator;

const MIN_MAPPED_SIZE: usize = 1024;

// SAFETY: a mapping is fresh and aligned to a page, which is more than any type here needs.
unsafe impl GlobalAlloc for MetadataAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size();
        if size < MIN_MAPPED_SIZE {
            // SAFETY: `GlobalAlloc::alloc` requires a `layout` of non-zero size, as `System` does.
            return unsafe { System.alloc(layout) };
        }
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: without `MAP_FIXED`, no existing mapping is replaced.
        let table = unsafe { libc::mmap(ptr::null_mut(), size, access, kind, -1, 0) };
        if table == libc::MAP_FAILED {
            return ptr::null_mut();
        }
        // Touched now, so that its page faults fall outside every measurement.
        // SAFETY: the mapping has `size` bytes.
        unsafe { table.write_bytes(0, size) };
        table.cast()
    }

    unsafe fn dealloc(&self, table: *mut u8, layout: Layout) {
        // SAFETY: `layout` is the one given to `alloc`, so its size selects the same branch.
        unsafe {
            if layout.size() < MIN_MAPPED_SIZE {
                System.dealloc(table, layout);
            } else {
                libc::munmap(table.cast(), layout.size());
            }
        }
    }
}

/// Prefetches the cache line of `entry` into L1.
#[inline(always)]
pub fn prefetch<T>(entry: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(entry.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) entry, options(nostack, readonly));
    }
}
