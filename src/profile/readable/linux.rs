use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_runtime::{errno, is_sandboxed};

pub const PROBE_COST_NS: u64 = 200;

static MAIN_THREAD_ID: AtomicUsize = AtomicUsize::new(0);

pub fn record_main_thread() {
    MAIN_THREAD_ID.store(get_thread_id(), Relaxed);
}

/// An address in the thread's stack, above all its frames. The kernel puts `AT_RANDOM` at the top
/// of the main thread's stack, and glibc puts the thread descriptor at the top of any other.
pub fn get_stack_end() -> usize {
    match get_thread_id() {
        // SAFETY: `getauxval` has no preconditions.
        id if id == MAIN_THREAD_ID.load(Relaxed) => unsafe {
            libc::getauxval(libc::AT_RANDOM) as _
        },
        id => id,
    }
}

/// `rt_sigprocmask` copies the new mask in before it rejects an unknown operation, and every threaded
/// program needs that call. A sandbox may still forbid it, so there no page counts as readable.
pub fn is_readable(page: usize) -> bool {
    !is_sandboxed() && {
        // SAFETY: the call fails with `EFAULT` or `EINVAL`, and changes nothing.
        unsafe { libc::syscall(libc::SYS_rt_sigprocmask, -1isize, page, 0usize, size_of::<u64>()) };
        errno::get() == libc::EINVAL
    }
}

fn get_thread_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}
