//! Our `malloc_zone_t`. It is never the default zone. It lets libmalloc find the owner of a pool
//! block that reaches it without being interposed, and it is how `fork` and memory pressure reach us.

use core::cell::UnsafeCell;
use core::ffi::{c_char, c_uint, c_void};
use core::ptr::null_mut;

use mach2::kern_return::{KERN_FAILURE, kern_return_t};
use tinymemmgr_runtime::{POOL, empty_cache, fork};

use super::libmalloc::{self, Zone};
use super::replacements;
use crate::malloc_api::{self, Pointer};

/// The last version in which libmalloc sets `errno` for a zone.
pub const VERSION: c_uint = 10;

#[repr(C)]
pub struct Callbacks {
    reserved: [usize; 2],
    pub size: extern "C" fn(Zone, Pointer) -> usize,
    malloc: extern "C" fn(Zone, usize) -> Pointer,
    calloc: extern "C" fn(Zone, usize, usize) -> Pointer,
    valloc: extern "C" fn(Zone, usize) -> Pointer,
    pub free: unsafe extern "C" fn(Zone, Pointer),
    pub realloc: unsafe extern "C" fn(Zone, Pointer, usize) -> Pointer,
    destroy: extern "C" fn(Zone),
    pub name: *const c_char,
    batch_malloc: unsafe extern "C" fn(Zone, usize, *mut Pointer, c_uint) -> c_uint,
    pub batch_free: unsafe extern "C" fn(Zone, *mut Pointer, c_uint),
    introspection: &'static Introspection,
    pub version: c_uint,
    memalign: extern "C" fn(Zone, usize, usize) -> Pointer,
    pub free_definite_size: unsafe extern "C" fn(Zone, Pointer, usize),
    pressure_relief: extern "C" fn(Zone, usize) -> usize,
    pub claimed_address: extern "C" fn(Zone, Pointer) -> c_uint,
    newer_fields: [usize; 7],
}

#[repr(C)]
struct Introspection {
    /// `leaks` and `heap` call this from outside the process; they see none of our blocks.
    enumerator: extern "C" fn() -> kern_return_t,
    good_size: extern "C" fn(Zone, usize) -> usize,
    check: extern "C" fn(Zone) -> c_uint,
    print: extern "C" fn(Zone),
    log: extern "C" fn(Zone),
    force_lock: extern "C" fn(Zone),
    force_unlock: extern "C" fn(Zone),
    statistics: unsafe extern "C" fn(Zone, *mut Statistics),
    zone_locked: extern "C" fn(Zone) -> c_uint,
    discharge_hooks: [usize; 4],
    reinit_lock: unsafe extern "C" fn(),
    newer_fields: [usize; 3],
}

#[repr(C)]
struct Statistics {
    blocks_in_use: c_uint,
    size_in_use: usize,
    max_size_in_use: usize,
    size_allocated: usize,
}

const _: () = assert!(size_of::<Callbacks>() == 200 && size_of::<Introspection>() == 136);

/// Writable, because tools that trace allocations patch every zone.
struct ZoneCell(UnsafeCell<Callbacks>);

// SAFETY: we only ever take its address.
unsafe impl Sync for ZoneCell {}

static ZONE: ZoneCell = ZoneCell(UnsafeCell::new(Callbacks {
    reserved: [0; 2],
    size,
    malloc,
    calloc,
    valloc,
    free,
    realloc,
    destroy: do_nothing,
    name: c"tinymemmgr".as_ptr(),
    batch_malloc,
    batch_free,
    introspection: &Introspection {
        enumerator,
        good_size,
        check,
        print: do_nothing,
        log: do_nothing,
        force_lock: do_nothing,
        force_unlock: do_nothing,
        statistics,
        zone_locked,
        discharge_hooks: [0; 4],
        reinit_lock: fork::on_fork_in_child,
        newer_fields: [0; 3],
    },
    version: VERSION,
    memalign,
    free_definite_size,
    pressure_relief,
    claimed_address,
    newer_fields: [0; 7],
}));

/// # Safety
/// Called once, and not from within libmalloc.
pub unsafe fn register() {
    // SAFETY: the zone is complete for its version, and is static.
    unsafe { libmalloc::malloc_zone_register(Zone(ZONE.0.get().cast::<c_void>())) }
}

/// libmalloc calls this with any address while it searches for the owning zone, so it never forwards.
extern "C" fn size(_: Zone, pointer: Pointer) -> usize {
    POOL.block_size_at(pointer.addr()).unwrap_or(0)
}

extern "C" fn claimed_address(_: Zone, pointer: Pointer) -> c_uint {
    POOL.block_size_at(pointer.addr()).is_some().into()
}

extern "C" fn malloc(_: Zone, size: usize) -> Pointer {
    replacements::malloc(size)
}

extern "C" fn calloc(_: Zone, count: usize, size: usize) -> Pointer {
    replacements::calloc(count, size)
}

extern "C" fn valloc(_: Zone, size: usize) -> Pointer {
    replacements::valloc(size)
}

extern "C" fn memalign(_: Zone, alignment: usize, size: usize) -> Pointer {
    let mut block = null_mut();
    // SAFETY: `block` is writable, and stays null on failure.
    unsafe { replacements::posix_memalign(&raw mut block, alignment, size) };
    block
}

unsafe extern "C" fn realloc(_: Zone, pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe { replacements::realloc(pointer, size) }
}

unsafe extern "C" fn free(_: Zone, pointer: Pointer) {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe { replacements::free(pointer) }
}

unsafe extern "C" fn free_definite_size(zone: Zone, pointer: Pointer, _size: usize) {
    // SAFETY: `pointer` is null or a live block, and is not used after this call.
    unsafe { free(zone, pointer) }
}

unsafe extern "C" fn batch_malloc(
    zone: Zone,
    size: usize,
    out: *mut Pointer,
    count: c_uint,
) -> c_uint {
    let blocks = (0..count as usize).map(|index| (index, malloc(zone, size)));
    let allocated = blocks.take_while(|(_, block)| !block.is_null());
    // SAFETY: the caller's array has `count` entries.
    allocated.fold(0, |_, (index, block)| unsafe {
        out.add(index).write(block);
        index as c_uint + 1
    })
}

unsafe extern "C" fn batch_free(zone: Zone, pointers: *mut Pointer, count: c_uint) {
    // SAFETY: the caller's array has `count` entries, each null or a live block.
    (0..count as usize).for_each(|index| unsafe { free(zone, pointers.add(index).read()) });
}

extern "C" fn pressure_relief(_: Zone, _goal: usize) -> usize {
    malloc_api::release_now()
}

extern "C" fn good_size(_: Zone, size: usize) -> usize {
    replacements::malloc_good_size(size)
}

unsafe extern "C" fn statistics(_: Zone, out: *mut Statistics) {
    empty_cache();
    let usage = POOL.usage();
    let statistics = Statistics {
        blocks_in_use: usage.held_blocks.try_into().unwrap_or(c_uint::MAX),
        size_in_use: usage.held_bytes as usize,
        max_size_in_use: POOL.peak_resident_bytes(),
        size_allocated: POOL.resident_bytes(),
    };
    // SAFETY: `out` points to a writable `malloc_statistics_t`.
    unsafe { out.write(statistics) };
}

extern "C" fn enumerator() -> kern_return_t {
    KERN_FAILURE
}

extern "C" fn check(_: Zone) -> c_uint {
    1
}

extern "C" fn zone_locked(_: Zone) -> c_uint {
    0
}

extern "C" fn do_nothing(_: Zone) {}
