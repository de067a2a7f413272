//! Starts the pool in the first small allocation, which may precede every initializer.
//!
//! `dlopen` and `pthread_atfork` each take a libc lock, which an allocating thread may hold or
//! block. So those two calls are made by the load-time initializer instead.

use core::cell::UnsafeCell;
use core::ffi::c_int;

use tinymemmgr_runtime::{self as runtime, Options, errno, fork};

use crate::no_unload;

// The libc crate gives this a different type on each system.
unsafe extern "C" {
    fn pthread_once(control: *mut libc::pthread_once_t, routine: extern "C" fn()) -> c_int;
}

struct Once(UnsafeCell<libc::pthread_once_t>);

// SAFETY: only `pthread_once` accesses the cell, and it synchronizes its callers.
unsafe impl Sync for Once {}

static START_ONCE: Once = Once(UnsafeCell::new(libc::PTHREAD_ONCE_INIT));

/// Returns when the pool has started, or has permanently failed to start.
#[cold]
pub fn start_once() {
    extern "C" fn start() {
        // SAFETY: `pthread_once` makes this the only call.
        unsafe { runtime::start(Options::DEFAULT) };
    }
    // SAFETY: `START_ONCE` is a static, initialized to `PTHREAD_ONCE_INIT`.
    unsafe { pthread_once(START_ONCE.0.get(), start) };
}

#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func,mod_init_funcs"))]
static INITIALIZER: extern "C" fn() = on_load;

extern "C" fn on_load() {
    errno::preserve(|| {
        no_unload::prevent_unload();
        // SAFETY: these are the prepare and child handlers, and `prevent_unload` keeps them mapped.
        unsafe { libc::pthread_atfork(Some(before_fork), None, Some(fork::on_fork_in_child)) };
    });
}

/// Completes the start first, so that the child never inherits a partly initialized pool.
extern "C" fn before_fork() {
    start_once();
}
