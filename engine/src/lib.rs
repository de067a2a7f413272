//! The C interface. `include/tinymemmgr.h` has each function's contract.

#![no_std]
#![expect(clippy::missing_safety_doc, reason = "the header is the documentation")]

use core::ffi::c_int;

use tinymemmgr_alloc::{Statistics, raw};

#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_alloc(size: usize, alignment: usize) -> *mut u8 {
    raw::allocate(size, alignment)
}

type OnFailure = extern "C" fn(size: usize, alignment: usize) -> *mut u8;

/// `on_failure` may throw. It is called last, with no cleanup pending, and `build.rs` always builds
/// these functions with unwind tables and without landing pads. So an exception unwinds through
/// their frames as through a C function's, with or without tail calls.
#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_alloc_or(
    size: usize,
    alignment: usize,
    on_failure: OnFailure,
) -> *mut u8 {
    match raw::allocate_cached(size, alignment) {
        Some(block) => block.as_ptr(),
        None => allocate_or_call_slow(size, alignment, on_failure),
    }
}

#[cold]
#[inline(never)]
extern "C" fn allocate_or_call_slow(
    size: usize,
    alignment: usize,
    on_failure: OnFailure,
) -> *mut u8 {
    let block = raw::allocate(size, alignment);
    if block.is_null() { on_failure(size, alignment) } else { block }
}

#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_alloc_zeroed(size: usize, alignment: usize) -> *mut u8 {
    raw::allocate_zeroed(size, alignment)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tinymemmgr_resize(
    pointer: *mut u8,
    size: usize,
    alignment: usize,
) -> *mut u8 {
    // SAFETY: the header requires `pointer` to be null or a live block.
    unsafe { raw::resize(pointer, size, alignment) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tinymemmgr_free(pointer: *mut u8) {
    // SAFETY: the header requires null or a live block that is not used again.
    unsafe { raw::free(pointer) }
}

/// Ignores `_size`, which does not determine the size class: the block may have been resized in
/// place, or belong to the system allocator. Reading the class costs one load.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tinymemmgr_free_sized(pointer: *mut u8, _size: usize) {
    // SAFETY: the header requires null or a live block that is not used again.
    unsafe { raw::free(pointer) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn tinymemmgr_usable_size(pointer: *const u8) -> usize {
    // SAFETY: the header requires `pointer` to be null or a live block.
    unsafe { raw::usable_size(pointer) }
}

#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_owns(address: *const u8) -> c_int {
    tinymemmgr_alloc::owns(address).into()
}

#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_release_now() -> usize {
    tinymemmgr_alloc::release_now()
}

#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_statistics() -> Statistics {
    tinymemmgr_alloc::statistics()
}

#[cfg(all(feature = "standalone", not(test)))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    tinymemmgr_runtime::output::abort_with_message(format_args!("internal error: {info}"))
}
