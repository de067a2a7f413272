//! Per-process and per-thread resource usage, from the operating system.

#[cfg(target_os = "linux")]
pub mod huge_pages;
#[cfg_attr(target_os = "macos", path = "darwin.rs")]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
mod platform;

pub use platform::{
    count_voluntary_switches, get_huge_page_bytes, get_reclaimable_bytes, get_resident_bytes,
};

/// The result of [`get_serving_library`] when libmalloc's nano zone owns the block.
pub const NANO_ZONE: &str = "libmalloc's nano zone";

use std::ffi::{CStr, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::time::Duration;

/// Returns the user and system time of all threads.
pub fn get_process_cpu_time() -> Duration {
    read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// Returns the user and system time of the calling thread.
pub fn get_thread_cpu_time() -> Duration {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID)
}

fn read_clock(clock_id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    unsafe { libc::clock_gettime(clock_id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn lower_thread_priority() {
    let (scope, priority) = platform::LOWEST_PRIORITY;
    // SAFETY: the call touches no memory.
    assert_eq!(unsafe { libc::setpriority(scope, 0, priority) }, 0, "setpriority failed");
}

/// The path of the library that serves a small `malloc`. tinymemmgr may be loaded and yet forward
/// everything, so it counts only if its pool owns the block.
pub fn get_serving_library() -> String {
    type Owns = unsafe extern "C" fn(*const c_void) -> c_int;
    // SAFETY: the symbol, if present, has the type `Owns`, and the block is live until the end.
    unsafe {
        let block = std::hint::black_box(libc::malloc(48));
        let owns = libc::dlsym(libc::RTLD_DEFAULT, c"tinymemmgr_injected_owns".as_ptr());
        let library = match transmute::<*mut c_void, Option<Owns>>(owns) {
            Some(pool_owns) if pool_owns(block) != 0 => get_library_path(owns),
            Some(_) => "the system allocator, behind an idle tinymemmgr".to_owned(),
            None => platform::get_allocator_path(block),
        };
        libc::free(block);
        library
    }
}

fn get_library_path(code: *const c_void) -> String {
    // SAFETY: `Dl_info` is plain pointers, and its name is a C string if the call succeeds.
    unsafe {
        let mut info: libc::Dl_info = zeroed();
        assert!(libc::dladdr(code, &mut info) != 0, "dladdr found no image at {code:?}");
        CStr::from_ptr(info.dli_fname).to_string_lossy().into_owned()
    }
}
