//! `fork` handlers. No prepare handler is needed, since the pool tolerates threads that never resume.

use crate::POOL;

/// # Safety
/// The process is the child of a `fork`, and has one thread.
pub unsafe extern "C" fn on_fork_in_child() {
    // SAFETY: the child of a `fork` has no other thread.
    unsafe { POOL.reset_after_fork() };
}
