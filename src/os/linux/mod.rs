//! Linux with glibc: `LD_PRELOAD` puts this library's exports first in the symbol lookup order.

mod deep_bind;
mod elf;
mod exec_hooks;
mod exports;
mod fallback;
mod foreign_allocator;
mod heap_info;
pub mod modules;
mod next;
mod rebind;
mod symbol;
mod syscall_hooks;
mod tuning;

use tinymemmgr_runtime::fork;

pub use deep_bind::prepare;
pub use fallback::NEXT as SYSTEM;
pub use foreign_allocator::has_own_allocator;

/// Connects the started pool to the process. `forwards_only_large` means that only large blocks
/// reach the next allocator, so that `operator new` gains by calling the pool directly.
///
/// # Safety
/// Must be called at most once, from the initializer.
pub unsafe fn attach(forwards_only_large: bool) -> bool {
    // glibc initializes its allocator in the first call, without a lock: it relies on the `calloc`
    // in `pthread_create` to precede any second thread. The pool serves that call, so force the
    // initialization here. Option 0 does not exist, so `mallopt` has no other effect.
    next::MALLOPT.get()(0, 0);
    if forwards_only_large {
        rebind::bypass_cxx_runtime();
    }
    tuning::apply_environment();
    register_fork_handler(fork::on_fork_in_child)
}

/// Avoids `pthread_atfork`, which imports a symbol that musl lacks: musl's loader would abort.
pub fn register_fork_handler(child_handler: unsafe extern "C" fn()) -> bool {
    next::REGISTER_ATFORK.resolve().is_some_and(|register| register(0, 0, child_handler, 0) == 0)
}
