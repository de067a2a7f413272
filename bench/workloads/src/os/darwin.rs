use super::{NANO_ZONE, get_library_path};
use std::ffi::c_void;
use std::mem::zeroed;

/// For `setpriority`: the calling thread, in the background.
pub(super) const LOWEST_PRIORITY: (i32, i32) = (libc::PRIO_DARWIN_THREAD, libc::PRIO_DARWIN_BG);

/// Returns 0: `phys_footprint` already excludes reusable pages.
pub fn get_reclaimable_bytes() -> usize {
    0
}

/// Returns 0: macOS has no transparent huge pages.
pub fn get_huge_page_bytes() -> usize {
    0
}

/// Returns `None`: macOS counts context switches only per process.
pub fn count_voluntary_switches() -> Option<u64> {
    None
}

/// The process's `phys_footprint`. Does not allocate.
pub fn get_resident_bytes() -> usize {
    // SAFETY: the structure is plain integers, and is the one that this flavour fills in.
    unsafe {
        let mut usage: libc::rusage_info_v0 = zeroed();
        let status =
            libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V0, (&raw mut usage).cast());
        assert_eq!(status, 0, "cannot read the memory footprint");
        usage.ri_phys_footprint as usize
    }
}

/// The library that allocated the block. Some allocators interpose `malloc`, and others leave it
/// alone and become the default zone.
///
/// # Safety
/// `block` is a live block from `malloc`.
pub(super) unsafe fn get_allocator_path(block: *mut c_void) -> String {
    /// The top bits of every address in the nano zone.
    const NANO_SIGNATURE: usize = 6;
    /// The start of `malloc_zone_t`.
    #[repr(C)]
    struct Zone {
        reserved: [*const c_void; 2],
        size: unsafe extern "C" fn(*const Zone, *const c_void) -> usize,
        malloc: *const c_void,
    }
    unsafe extern "C" {
        fn malloc_get_all_zones(
            task: u32,
            reader: *const c_void,
            zones: &mut *const &Zone,
            count: &mut u32,
        ) -> i32;
    }
    let is_libmalloc = |library: &String| library.contains("libsystem_malloc");
    let malloc_library = get_library_path(libc::malloc as *const c_void);
    if !is_libmalloc(&malloc_library) {
        return malloc_library;
    }
    let (mut zones, mut count) = (std::ptr::null(), 0);
    // SAFETY: with no reader the call returns this process's own table, and ignores the task.
    let owner = unsafe {
        assert_eq!(malloc_get_all_zones(0, std::ptr::null(), &mut zones, &mut count), 0);
        let zones = std::slice::from_raw_parts(zones, count as usize);
        zones.iter().find(|&&zone| (zone.size)(zone, block) != 0).expect("a zone owns the block")
    };
    match get_library_path(owner.malloc) {
        library if is_libmalloc(&library) && block.addr() >> 44 == NANO_SIGNATURE => {
            NANO_ZONE.into()
        }
        library => library,
    }
}
