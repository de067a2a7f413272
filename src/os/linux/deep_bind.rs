//! Supports code that calls glibc's allocator directly: a plug-in opened with `RTLD_DEEPBIND`, a
//! `dlsym` on libc's handle, or a wrapper that calls `__libc_free`.
//!
//! Such code still receives pool blocks, from `strdup` or from its host, and would pass them to
//! glibc. So glibc's symbol table entries for the functions that take a block are patched to the
//! functions here, which handle pool blocks and forward all others to glibc. They never forward to
//! the next allocator, which may be the calling wrapper.

use core::ffi::CStr;
use core::ops::ControlFlow;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_runtime::errno;

use super::elf::{self, Object};
use super::fallback::GLIBC;
use super::foreign_allocator::has_own_allocator;
use super::next::{self, glibc};
use super::symbol::{LazyFunction, is_glibc, is_this_library};
use crate::malloc_api::{self, Pointer};
use crate::{environment, profile};

/// Resolves the forwarded functions, and patches glibc's symbols unless the pool will stay
/// disabled. Runs in the initializer, or in the first `malloc` if that is earlier: another
/// library's initializer may call `dlopen`, which allocates before it binds symbols.
pub fn prepare() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if IS_PREPARED.swap(true, Relaxed) {
        return;
    }
    // Resolve these before glibc's symbol table is patched.
    glibc::resolve_all();
    next::resolve_all();
    next::default_scope::resolve_all();
    if environment::read_settings(|_| {}).off || has_own_allocator() {
        return;
    }
    let mut is_after_this_library = false;
    elf::for_each_object(|object| {
        is_after_this_library |= is_this_library(object);
        if !is_glibc(object) {
            return ControlFlow::Continue(());
        }
        if is_after_this_library {
            errno::preserve(|| patch_glibc_symbols(object));
        }
        ControlFlow::Break(())
    });
}

fn patch_glibc_symbols(glibc: Object) {
    // The value of an `STT_GNU_IFUNC` symbol must be a resolver, so each function has one.
    macro_rules! patch_symbols {
        ($names:expr, $function:ident) => {{
            extern "C" fn resolve() -> *const () {
                $function as *const ()
            }
            for name in $names {
                patch_symbol(glibc, name, resolve);
            }
        }};
    }
    patch_symbols!([c"free", c"cfree", c"__libc_free"], glibc_free);
    patch_symbols!([c"realloc", c"__libc_realloc"], glibc_realloc);
    patch_symbols!([c"malloc_usable_size"], glibc_usable_size);
}

fn patch_symbol(glibc: Object, name: &CStr, resolve: extern "C" fn() -> *const ()) -> Option<()> {
    let symbol = glibc.find_symbol(name)?.as_ptr();
    // SAFETY: `symbol` is an aligned entry of glibc's symbol table. A concurrent lookup finds the
    // old or the new function, and both are valid.
    unsafe {
        let target = if elf::is_ifunc(&symbol.read()) { resolve as *const () } else { resolve() };
        let value = &raw mut (*symbol).st_value;
        glibc.patch_word(value.cast(), target.addr().wrapping_sub(glibc.base))
    }
}

// The patched entries point to private functions, because another object could interpose an export.

unsafe extern "C" fn glibc_free(pointer: Pointer) {
    // SAFETY: `free` requires null or a live block that is not used again.
    unsafe { free_or_forward(&glibc::FREE, pointer) }
}

unsafe extern "C" fn glibc_realloc(pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `realloc` requires null or a live block.
    unsafe { realloc_or_forward(&glibc::REALLOC, pointer, size) }
}

unsafe extern "C" fn glibc_usable_size(pointer: Pointer) -> usize {
    // SAFETY: `malloc_usable_size` requires null or a live block.
    unsafe { malloc_api::usable_size(pointer, GLIBC) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __libc_free(pointer: Pointer) {
    // SAFETY: `free` requires null or a live block that is not used again.
    unsafe { free_or_forward(&next::LIBC_FREE, pointer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __libc_realloc(pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `realloc` requires null or a live block.
    unsafe { realloc_or_forward(&next::LIBC_REALLOC, pointer, size) }
}

unsafe fn free_or_forward(
    original: &LazyFunction<unsafe extern "C" fn(Pointer)>,
    pointer: Pointer,
) {
    // SAFETY: `pointer` is null or a live block of the pool or `original`, and is not used again.
    unsafe {
        match malloc_api::is_pool_pointer(pointer) {
            true => malloc_api::free(pointer, GLIBC),
            false => original.get()(profile::record_free(pointer)),
        }
    }
}

unsafe fn realloc_or_forward(
    original: &LazyFunction<unsafe extern "C" fn(Pointer, usize) -> Pointer>,
    pointer: Pointer,
    size: usize,
) -> Pointer {
    // SAFETY: `pointer` is null or a live block of the pool or of `original`.
    unsafe {
        match malloc_api::is_pool_pointer(pointer) {
            true => malloc_api::realloc(pointer, size, GLIBC),
            false => original.get()(profile::record_free(pointer), size),
        }
    }
}
