//! Counts the memory that RSS omits on Linux.
//!
//! `MADV_DONTNEED` or `munmap` on part of a transparent huge page unmaps that part, but the whole
//! page stays allocated until the kernel splits it under memory pressure.

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_HUGE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, page_region, pm_scan_arg,
};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

const PAGE_BYTES: u64 = 4096;
const PAGES_PER_HUGE_PAGE: u64 = 512;
const USER_ADDRESS_END: u64 =
    if cfg!(target_arch = "x86_64") { (1 << 47) - PAGE_BYTES } else { 1 << 48 };

/// One entry of `pagemap` or `kpageflags` for each base page of a huge page.
type Entries = [u64; PAGES_PER_HUGE_PAGE as usize];

/// Returns the unmapped bytes of the huge pages that are partly mapped in the process whose
/// `/proc/PID/pagemap` is at `pagemap_path`. Does not allocate.
///
/// Fails without root, before Linux 6.7, and if the base page size is not 4 KiB.
pub fn count_unmapped_bytes(pagemap_path: &Path) -> io::Result<usize> {
    // SAFETY: `sysconf` accesses no caller memory.
    if unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64 != PAGE_BYTES {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let (pagemap, page_flags) = (File::open(pagemap_path)?, File::open("/proc/kpageflags")?);
    let (mut next_address, mut unmapped_count) = (0, 0);
    while let Some(address) = find_base_page(&pagemap, next_address)? {
        let first_page = address / PAGE_BYTES / PAGES_PER_HUGE_PAGE * PAGES_PER_HUGE_PAGE;
        unmapped_count += count_unmapped_pages(&read_entries(&pagemap, first_page)?, &page_flags)?;
        next_address = USER_ADDRESS_END.min((first_page + PAGES_PER_HUGE_PAGE) * PAGE_BYTES);
    }
    Ok((unmapped_count * PAGE_BYTES) as usize)
}

/// Returns the first address from `start` on where a page-table entry maps one anonymous page.
/// Unlike a read of `pagemap`, the scan skips the terabytes that some allocators reserve.
fn find_base_page(pagemap: &File, start: u64) -> io::Result<Option<u64>> {
    const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<pm_scan_arg>(b'f' as u32, 16);
    let excluded = u64::from(PAGE_IS_FILE | PAGE_IS_HUGE | PAGE_IS_PFNZERO);
    let mut region = page_region { start: 0, end: 0, categories: 0 };
    let mut request = pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        flags: 0,
        start,
        end: USER_ADDRESS_END,
        walk_end: 0,
        vec: (&raw mut region).expose_provenance() as u64,
        vec_len: 1,
        max_pages: 1,
        category_inverted: excluded,
        category_mask: excluded | u64::from(PAGE_IS_PRESENT),
        category_anyof_mask: 0,
        return_mask: 0,
    };
    // SAFETY: the kernel writes only to `request` and to the `vec_len` regions at `vec`.
    match unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut request) } {
        ..0 => Err(io::Error::last_os_error()),
        region_count => Ok((region_count > 0).then_some(region.start)),
    }
}

/// `entries` are the `pagemap` entries of one aligned 2 MiB range.
fn count_unmapped_pages(entries: &Entries, page_flags: &File) -> io::Result<u64> {
    const PRESENT: u64 = 1 << 63;
    const FRAME_MASK: u64 = (1 << 55) - 1;
    /// `KPF_COMPOUND_TAIL` and `KPF_THP`.
    const HUGE_PAGE_TAIL: u64 = 1 << 16 | 1 << 22;
    // A huge page is aligned both virtually and physically, which few other pages are by chance.
    let head_frames = entries.iter().zip(0..).filter_map(|(entry, page_index)| {
        let frame = entry & FRAME_MASK;
        (entry & PRESENT != 0 && frame % PAGES_PER_HUGE_PAGE == page_index)
            .then(|| frame - page_index)
    });
    let mut checked_frame = None;
    for head_frame in head_frames.clone() {
        if checked_frame.replace(head_frame) == Some(head_frame) {
            continue;
        }
        let flags = read_entries(page_flags, head_frame)?;
        if flags[1..].iter().all(|flags| flags & HUGE_PAGE_TAIL == HUGE_PAGE_TAIL) {
            let mapped_count = head_frames.filter(|&frame| frame == head_frame).count();
            return Ok(PAGES_PER_HUGE_PAGE - mapped_count as u64);
        }
    }
    Ok(0)
}

/// Entries past the end of `file` read as 0.
fn read_entries(file: &File, first_index: u64) -> io::Result<Entries> {
    let mut bytes = [[0; size_of::<u64>()]; PAGES_PER_HUGE_PAGE as usize];
    file.read_at(bytes.as_flattened_mut(), first_index * size_of::<u64>() as u64)?;
    Ok(bytes.map(u64::from_ne_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::MIB;

    #[test]
    #[ignore = "needs root, Linux 6.7 and transparent huge pages"]
    fn only_the_released_part_of_a_partly_mapped_huge_page_is_counted() {
        let count_bytes = || count_unmapped_bytes(Path::new("/proc/self/pagemap")).unwrap();
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: every access and advice lies within the new mapping of 6 MiB.
        unsafe {
            let mapping = libc::mmap(std::ptr::null_mut(), 6 * MIB, protection, flags, -1, 0);
            let start = mapping.map_addr(|address| address.next_multiple_of(2 * MIB));
            assert_eq!(libc::madvise(start, 4 * MIB, libc::MADV_HUGEPAGE), 0);
            start.cast::<u8>().write_bytes(1, 4 * MIB);
            let initial_bytes = count_bytes();
            libc::madvise(start, 3 * MIB / 2, libc::MADV_DONTNEED);
            assert_eq!(count_bytes() - initial_bytes, 3 * MIB / 2);
            libc::madvise(start, 2 * MIB, libc::MADV_DONTNEED);
            assert_eq!(count_bytes(), initial_bytes);
        }
    }
}
