//! The replacement for each of libmalloc's entry points, with that function's contract.
//!
//! A `malloc_type_*` function is its untyped form with one more argument at the end, which both
//! calling conventions let the callee ignore. So the table pairs both with one function.

use core::ffi::{c_int, c_uint};

use tinymemmgr_runtime::{Class, errno, forwarded, page_size};

use super::libmalloc::{self, Plain, Zone};
use crate::limits::LIMITS;
use crate::malloc_api::{self, Fallback, Pointer, Request};
use crate::profile;

define_table_symbols!(
    malloc,
    calloc,
    realloc,
    reallocf,
    free,
    valloc,
    aligned_alloc,
    posix_memalign
);
define_table_symbols!(malloc_size, malloc_good_size, zone_batch_free);
define_table_symbols!(
    zone_malloc,
    zone_calloc,
    zone_realloc,
    zone_free,
    zone_valloc,
    zone_memalign
);
define_table_symbols!(zone_malloc_with_options, zone_malloc_with_type_and_options);

/// The only option that the pool can honour.
const OPTION_CLEAR: u64 = 1;
/// `MALLOC_ZONE_MALLOC_DEFAULT_ALIGN`, with which the size need not be a multiple of the alignment.
const DEFAULT_ALIGNMENT: usize = size_of::<Pointer>();

pub extern "C" fn malloc(size: usize) -> Pointer {
    malloc_api::malloc(size, Plain)
}

pub extern "C" fn calloc(count: usize, size: usize) -> Pointer {
    malloc_api::calloc(count, size, Plain)
}

pub unsafe extern "C" fn free(pointer: Pointer) {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe { malloc_api::free(pointer, Plain) }
}

pub unsafe extern "C" fn realloc(pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe { malloc_api::realloc(pointer, size, Plain) }
}

pub unsafe extern "C" fn reallocf(pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `pointer` is null or a live block, which a failed `realloc` leaves live.
    unsafe {
        let resized = realloc(pointer, size);
        if resized.is_null() && size != 0 {
            errno::preserve(|| free(pointer));
        }
        resized
    }
}

pub extern "C" fn valloc(size: usize) -> Pointer {
    malloc_api::allocate_aligned(page_size(), size, Plain, || libmalloc::valloc(size))
}

pub extern "C" fn aligned_alloc(alignment: usize, size: usize) -> Pointer {
    let original = || libmalloc::aligned_alloc(alignment, size);
    // Apple's refuses a size that is not a multiple of the alignment.
    if size & alignment.wrapping_sub(1) != 0 {
        let request = Request { size, class: None, zeroed: false, has_tried_cache: false };
        return malloc_api::allocate_or_forward(request, || forwarded::allocate(size, original));
    }
    malloc_api::allocate_aligned(alignment, size, Plain, original)
}

pub unsafe extern "C" fn posix_memalign(out: *mut Pointer, alignment: usize, size: usize) -> c_int {
    // SAFETY: `out` is writable, as `posix_memalign` requires.
    unsafe {
        let original = |out| libc::posix_memalign(out, alignment, size);
        malloc_api::posix_memalign(out, alignment, size, Plain, original)
    }
}

extern "C" fn malloc_size(pointer: Pointer) -> usize {
    // SAFETY: `malloc_size` accepts any address.
    unsafe { malloc_api::usable_size(pointer, Plain) }
}

pub extern "C" fn malloc_good_size(size: usize) -> usize {
    LIMITS.pooled.get_class(size).map_or_else(|| libmalloc::malloc_good_size(size), Class::size)
}

extern "C" fn zone_malloc(zone: Zone, size: usize) -> Pointer {
    if zone.is_default() { malloc_api::malloc(size, zone) } else { zone.malloc(size) }
}

extern "C" fn zone_calloc(zone: Zone, count: usize, size: usize) -> Pointer {
    if zone.is_default() { malloc_api::calloc(count, size, zone) } else { zone.calloc(count, size) }
}

extern "C" fn zone_memalign(zone: Zone, alignment: usize, size: usize) -> Pointer {
    // SAFETY: the caller passes a zone that is valid for the original function.
    let original = || unsafe { libmalloc::malloc_zone_memalign(zone, alignment, size) };
    if zone.is_default() {
        malloc_api::allocate_aligned(alignment, size, zone, original)
    } else {
        original()
    }
}

extern "C" fn zone_valloc(zone: Zone, size: usize) -> Pointer {
    // SAFETY: the caller passes a zone that is valid for the original function.
    let original = || unsafe { libmalloc::malloc_zone_valloc(zone, size) };
    if zone.is_default() {
        malloc_api::allocate_aligned(page_size(), size, zone, original)
    } else {
        original()
    }
}

extern "C" fn zone_malloc_with_options(
    zone: Zone,
    alignment: usize,
    size: usize,
    options: u64,
) -> Pointer {
    // SAFETY: the caller passes a zone that is valid for the original function.
    let original = || unsafe { libmalloc::malloc_with_options(zone, alignment, size, options) };
    if !zone.is_default() && !zone.0.is_null() {
        return original();
    }
    let is_poolable = options & !OPTION_CLEAR == 0
        && (matches!(alignment, 0 | DEFAULT_ALIGNMENT)
            || alignment.is_power_of_two() && size.is_multiple_of(alignment));
    let class = malloc_api::get_aligned_class(alignment.max(DEFAULT_ALIGNMENT), size);
    let class = class.filter(|_| is_poolable && LIMITS.pooled.contains(size));
    let zeroed = options == OPTION_CLEAR || LIMITS.should_zero(size);
    malloc_api::allocate_or_forward(Request { size, class, zeroed, has_tried_cache: false }, || {
        forwarded::allocate(size, original)
    })
}

/// The one typed form whose type is not its last argument.
extern "C" fn zone_malloc_with_type_and_options(
    zone: Zone,
    alignment: usize,
    size: usize,
    _type: u64,
    options: u64,
) -> Pointer {
    zone_malloc_with_options(zone, alignment, size, options)
}

/// Dispatches by address: CoreFoundation names the default zone for any block from `malloc`.
unsafe extern "C" fn zone_free(zone: Zone, pointer: Pointer) {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe {
        if zone.is_default() || malloc_api::is_pool_pointer(pointer) {
            malloc_api::free(pointer, zone);
        } else {
            zone.free(profile::record_free(pointer));
        }
    }
}

unsafe extern "C" fn zone_realloc(zone: Zone, pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe {
        if zone.is_default() {
            malloc_api::realloc(pointer, size, zone)
        } else if malloc_api::is_pool_pointer(pointer) {
            realloc(pointer, size)
        } else {
            zone.realloc(profile::record_free(pointer), size)
        }
    }
}

unsafe extern "C" fn zone_batch_free(zone: Zone, pointers: *mut Pointer, count: c_uint) {
    // SAFETY: `pointers` is a writable array of `count` entries, each null or a live block.
    unsafe { libmalloc::malloc_zone_batch_free(zone, pointers, free_pool_blocks(pointers, count)) }
}

/// Frees the pool's blocks, moves the others to the front, and returns the count of those.
///
/// # Safety
/// The array is writable and has `count` entries, each null or a live block.
pub unsafe fn free_pool_blocks(pointers: *mut Pointer, count: c_uint) -> c_uint {
    let mut foreign_count = 0;
    // SAFETY: every index is below `count`, and each entry is null or a live block.
    unsafe {
        for pointer in (0..count as usize).map(|index| pointers.add(index).read()) {
            if malloc_api::is_pool_pointer(pointer) {
                free(pointer);
            } else {
                pointers.add(foreign_count as usize).write(profile::record_free(pointer));
                foreign_count += 1;
            }
        }
    }
    foreign_count
}
