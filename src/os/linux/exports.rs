//! The exported `malloc` API. Each function has the contract of glibc's function of the same name.

use core::ffi::c_int;
use core::ptr::null_mut;

use tinymemmgr_runtime::{self as runtime, errno};

use super::fallback::NEXT;
use super::next::{self, default_scope};
use crate::malloc_api::{self, Pointer};

#[unsafe(no_mangle)]
extern "C" fn malloc(size: usize) -> Pointer {
    malloc_api::malloc(size, NEXT)
}

#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, size: usize) -> Pointer {
    malloc_api::calloc(count, size, NEXT)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(pointer: Pointer) {
    // SAFETY: `free` requires null or a live block that is not used again.
    unsafe { malloc_api::free(pointer, NEXT) }
}

/// An obsolete alias of `free`.
#[unsafe(no_mangle)]
unsafe extern "C" fn cfree(pointer: Pointer) {
    // SAFETY: `cfree` requires null or a live block that is not used again.
    unsafe { default_scope::FREE.get()(pointer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free_sized(pointer: Pointer, _size: usize) {
    // SAFETY: `free_sized` requires null or a live block that is not used again.
    unsafe { default_scope::FREE.get()(pointer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free_aligned_sized(pointer: Pointer, _alignment: usize, _size: usize) {
    // SAFETY: `free_aligned_sized` requires null or a live block that is not used again.
    unsafe { default_scope::FREE.get()(pointer) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `realloc` requires null or a live block.
    unsafe { malloc_api::realloc(pointer, size, NEXT) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn reallocarray(pointer: Pointer, count: usize, size: usize) -> Pointer {
    let Some(bytes) = count.checked_mul(size) else {
        errno::set(libc::ENOMEM);
        return null_mut();
    };
    // SAFETY: `reallocarray` requires null or a live block.
    unsafe { default_scope::REALLOC.get()(pointer, bytes) }
}

#[unsafe(no_mangle)]
extern "C" fn memalign(alignment: usize, size: usize) -> Pointer {
    malloc_api::allocate_aligned(alignment, size, NEXT, move || NEXT.memalign(alignment, size))
}

#[unsafe(no_mangle)]
extern "C" fn aligned_alloc(alignment: usize, size: usize) -> Pointer {
    malloc_api::allocate_aligned(alignment, size, NEXT, move || {
        next::ALIGNED_ALLOC.get()(alignment, size)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(output: *mut Pointer, alignment: usize, size: usize) -> c_int {
    // SAFETY: `posix_memalign` requires `output` to be valid for writes.
    unsafe {
        let original = move |output| next::POSIX_MEMALIGN.get()(output, alignment, size);
        malloc_api::posix_memalign(output, alignment, size, NEXT, original)
    }
}

#[unsafe(no_mangle)]
extern "C" fn valloc(size: usize) -> Pointer {
    malloc_api::allocate_aligned(runtime::page_size(), size, NEXT, move || next::VALLOC.get()(size))
}

#[unsafe(no_mangle)]
extern "C" fn pvalloc(size: usize) -> Pointer {
    let page_size = runtime::page_size();
    let rounded_size = size.max(1).checked_next_multiple_of(page_size).unwrap_or(size);
    malloc_api::allocate_aligned(page_size, rounded_size, NEXT, move || next::PVALLOC.get()(size))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn malloc_usable_size(pointer: Pointer) -> usize {
    // SAFETY: `malloc_usable_size` requires null or a live block.
    unsafe { malloc_api::usable_size(pointer, NEXT) }
}

#[unsafe(no_mangle)]
extern "C" fn malloc_trim(pad: usize) -> c_int {
    c_int::from(malloc_api::release_now() > 0) | next::MALLOC_TRIM.get()(pad)
}
