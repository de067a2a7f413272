//! macOS 11 and later.

pub mod memory;
pub mod process;
pub mod tls;

unsafe extern "C" {
    safe fn clock_gettime_nsec_np(clock: libc::clockid_t) -> u64;
}

/// The kernel updates this clock only at context switches and quantum expiries.
#[inline]
pub fn now_ms() -> u64 {
    clock_gettime_nsec_np(libc::CLOCK_UPTIME_RAW_APPROX) / 1_000_000
}

pub fn exact_now_ns() -> u64 {
    clock_gettime_nsec_np(libc::CLOCK_UPTIME_RAW)
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Overwrites `seed` with entropy. `arc4random` is avoided, since it allocates under its own lock.
pub fn randomize(seed: &mut usize) {
    // SAFETY: `seed` has `size_of::<usize>()` writable bytes.
    unsafe { libc::getentropy(core::ptr::from_mut(seed).cast(), size_of::<usize>()) };
}
