//! The calling thread's `errno`.

use core::ffi::c_int;

#[cfg(target_os = "linux")]
use libc::__errno_location as errno_location;
#[cfg(target_os = "macos")]
use libc::__error as errno_location;

pub fn get() -> c_int {
    // SAFETY: `errno_location` returns a valid pointer to this thread's `errno`.
    unsafe { errno_location().read() }
}

pub fn set(value: c_int) {
    // SAFETY: `errno_location` returns a valid pointer to this thread's `errno`.
    unsafe { errno_location().write(value) }
}

/// Runs `operation`, and then restores `errno`.
pub fn preserve<R>(operation: impl FnOnce() -> R) -> R {
    let saved = get();
    let result = operation();
    set(saved);
    result
}
