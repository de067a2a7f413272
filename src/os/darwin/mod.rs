//! macOS: the interpose table in `interpose/table.c` sends every other image's calls here. Our own calls to
//! the same names still reach the originals.

/// Defines the hidden symbols by which the interpose table names these functions. `no_mangle` would export them.
macro_rules! define_table_symbols {
    ($($function:ident),*) => {$(
        core::arch::global_asm!(
            concat!(".private_extern _tinymemmgr_interposed_", stringify!($function)),
            concat!(".set _tinymemmgr_interposed_", stringify!($function), ", {}"),
            sym $function,
        );
    )*};
}

mod children;
mod debug_tools;
mod default_zone;
mod foreign_zone;
mod image;
mod libmalloc;
pub mod modules;
mod replacements;
mod syscall_hooks;
mod zone;

pub use debug_tools::has_heap_debugger;
pub use foreign_zone::has_own_allocator;
pub use libmalloc::Plain as SYSTEM;

/// Caches the library's path, which `execve` needs even if the pool is off.
pub fn prepare() {
    crate::environment::get_library_path();
}

pub fn register_fork_handler(child_handler: unsafe extern "C" fn()) -> bool {
    // SAFETY: `child_handler` is in this library, which is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(child_handler)) == 0 }
}

/// Hooks the started pool into the process.
///
/// # Safety
/// Only start-up calls this.
pub unsafe fn attach(_forwards_only_large: bool) -> bool {
    // SAFETY: start-up happens once, and holds none of libmalloc's locks.
    unsafe {
        zone::register();
        default_zone::wrap_callbacks();
    }
    true
}
