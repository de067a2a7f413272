use super::huge_pages::count_unmapped_bytes;
use std::ffi::c_void;
use std::fs::File;
use std::io::Read;

/// For `setpriority`: the calling thread, at nice 19.
pub(super) const LOWEST_PRIORITY: (u32, i32) = (libc::PRIO_PROCESS, 19);

/// Resident memory that no file backs, with each partly mapped huge page counted whole where
/// [`count_unmapped_bytes`] is supported. Does not allocate.
pub fn get_resident_bytes() -> usize {
    let unmapped_bytes = count_unmapped_bytes("/proc/self/pagemap".as_ref()).unwrap_or(0);
    read_smaps_rollup("Anonymous:") + unmapped_bytes
}

/// The part of [`get_resident_bytes`] that is mapped as huge pages.
pub fn get_huge_page_bytes() -> usize {
    read_smaps_rollup("AnonHugePages:")
}

/// Returns the number of times that the calling thread has blocked.
pub fn count_voluntary_switches() -> Option<u64> {
    // SAFETY: `rusage` is plain integers, and the call writes only to `usage`.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_THREAD, &mut usage) == 0).then_some(usage.ru_nvcsw as u64)
    }
}

/// The part of [`get_resident_bytes`] that the kernel can reclaim, after `MADV_FREE`.
pub fn get_reclaimable_bytes() -> usize {
    read_smaps_rollup("LazyFree:")
}

fn read_smaps_rollup(label: &str) -> usize {
    let mut buffer = [0; 4096];
    let length = File::open("/proc/self/smaps_rollup")
        .and_then(|mut file| file.read(&mut buffer))
        .expect("/proc/self/smaps_rollup is readable");
    let kib = str::from_utf8(&buffer[..length]).ok().and_then(|text| {
        text.split_once(label)?.1.split_whitespace().next()?.parse::<usize>().ok()
    });
    kib.expect("smaps_rollup has the line") * 1024
}

/// The library that allocated the block.
pub(super) unsafe fn get_allocator_path(_block: *mut c_void) -> String {
    super::get_library_path(libc::malloc as *const c_void)
}
