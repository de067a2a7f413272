//! Detects an allocator, loaded after this library, that the program links or can call through its
//! own symbols, such as jemalloc's `dallocx` or `operator delete`. Any block from `malloc` may be
//! passed to it, even by a plug-in that is not loaded yet, so the pool must then stay disabled.

use core::ffi::{CStr, c_char};

use super::elf::{Object, find_object};
use super::symbol::{is_glibc, is_this_library};

/// The names other than `free` by which jemalloc, tcmalloc, mimalloc, snmalloc, rpmalloc and TBB
/// free a block.
const CUSTOM_FREE_SYMBOLS: [&CStr; 7] =
    [c"dallocx", c"sdallocx", c"tc_free", c"mi_free", c"sn_free", c"rpfree", c"scalable_free"];

pub fn has_own_allocator() -> bool {
    // The allocator of another C library, such as musl, is unsupported.
    let (Some(this_library), Some(glibc)) = (find_object(is_this_library), find_object(is_glibc))
    else {
        return true;
    };
    let (mut is_after_this_library, mut is_after_glibc) = (false, false);
    find_object(|object| {
        is_after_glibc |= object.base == glibc.base;
        let is_allocator =
            is_after_this_library && !is_after_glibc && object.find_symbol(c"free").is_some();
        is_after_this_library |= object.base == this_library.base;
        is_allocator
            && (CUSTOM_FREE_SYMBOLS.iter().any(|name| object.find_symbol(name).is_some())
                || find_object(|dependent| dependent.depends_on(object)).is_some()
                || is_called_directly(object, this_library, glibc))
    })
    .is_some()
}

/// AddressSanitizer aborts if any library is loaded before its runtime. Such a program links that
/// allocator, so every call is forwarded and the check is unnecessary. A definition of this
/// function in the executable takes precedence.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Whether an object imports a symbol from `allocator`. Symbols that the importer defines itself
/// are ignored: libstdc++, a dependency of some allocators, imports all of its own operators.
fn is_called_directly(allocator: Object, this_library: Object, glibc: Object) -> bool {
    find_object(|caller| {
        caller.iter_imports().any(|import| {
            let defines = |object: Object| object.find_symbol(import.name).is_some();
            defines(allocator) && ![caller, this_library, glibc].into_iter().any(defines)
        })
    })
    .is_some()
}
