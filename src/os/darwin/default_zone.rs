//! Makes the default zone's own callbacks accept pool blocks.
//!
//! Interposing cannot catch `zone->size(zone, block)`, which SQLite calls on every buffer from
//! `malloc_zone_malloc`. So the callbacks that take a block are replaced in the zone's structure.

use core::ffi::c_uint;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};

use tinymemmgr_runtime::POOL;

use super::libmalloc::{self, Zone};
use super::replacements;
use super::zone::{Callbacks, VERSION};
use crate::malloc_api::{self, Pointer};
use crate::profile;

/// The zone's original callback, of type `F`. It is stored (Release) before the wrapper that loads
/// it (Acquire) is installed.
struct OriginalCallback<F>(AtomicPtr<()>, core::marker::PhantomData<F>);

impl<F: Copy> OriginalCallback<F> {
    const fn new() -> Self {
        const { assert!(size_of::<F>() == size_of::<*mut ()>()) };
        Self(AtomicPtr::new(null_mut()), core::marker::PhantomData)
    }

    /// A null slot stays null: libmalloc skips an optional callback that is null.
    ///
    /// # Safety
    /// `F` is a function pointer, and the slot is writable and holds one or null.
    unsafe fn wrap(&self, slot: *mut F, wrapper: F) {
        // SAFETY: `slot` is writable and `F` is pointer-sized. The store is atomic, since other
        // threads may be calling through the slot.
        unsafe {
            let slot = AtomicPtr::<()>::from_ptr(slot.cast());
            let original = slot.load(Acquire);
            if !original.is_null() {
                self.0.store(original, Release);
                slot.store(core::mem::transmute_copy(&wrapper), Release);
            }
        }
    }

    fn get(&self) -> F {
        // SAFETY: only the wrapper calls this, and `wrap` stored an `F` before it installed that.
        unsafe { core::mem::transmute_copy(&self.0.load(Acquire)) }
    }
}

static SIZE: OriginalCallback<extern "C" fn(Zone, Pointer) -> usize> = OriginalCallback::new();
static FREE: OriginalCallback<unsafe extern "C" fn(Zone, Pointer)> = OriginalCallback::new();
static FREE_SIZED: OriginalCallback<unsafe extern "C" fn(Zone, Pointer, usize)> =
    OriginalCallback::new();
static REALLOC: OriginalCallback<unsafe extern "C" fn(Zone, Pointer, usize) -> Pointer> =
    OriginalCallback::new();
static BATCH_FREE: OriginalCallback<unsafe extern "C" fn(Zone, *mut Pointer, c_uint)> =
    OriginalCallback::new();
static CLAIMED_ADDRESS: OriginalCallback<extern "C" fn(Zone, Pointer) -> c_uint> =
    OriginalCallback::new();

/// The default zone is a proxy for the first registered zone, alone on a page of libmalloc's data.
/// If its version is below [`VERSION`] or `mprotect` fails, requests that name it are forwarded.
///
/// # Safety
/// Called once.
pub unsafe fn wrap_callbacks() {
    let default = libmalloc::malloc_default_zone();
    let zone = default.0.cast::<Callbacks>();
    let writable = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the zone is never destroyed, and is written only after `mprotect` has succeeded.
    unsafe {
        let has_known_layout = (*zone).version >= VERSION;
        if has_known_layout && libc::mprotect(default.0, size_of::<Callbacks>(), writable) == 0 {
            FREE.wrap(&raw mut (*zone).free, free);
            FREE_SIZED.wrap(&raw mut (*zone).free_definite_size, free_sized);
            REALLOC.wrap(&raw mut (*zone).realloc, realloc);
            BATCH_FREE.wrap(&raw mut (*zone).batch_free, batch_free);
            CLAIMED_ADDRESS.wrap(&raw mut (*zone).claimed_address, claimed_address);
            SIZE.wrap(&raw mut (*zone).size, size);
            default.set_as_default();
        }
    }
}

extern "C" fn size(zone: Zone, pointer: Pointer) -> usize {
    POOL.block_size_at(pointer.addr()).unwrap_or_else(|| SIZE.get()(zone, pointer))
}

extern "C" fn claimed_address(zone: Zone, pointer: Pointer) -> c_uint {
    POOL.block_size_at(pointer.addr()).map_or_else(|| CLAIMED_ADDRESS.get()(zone, pointer), |_| 1)
}

unsafe extern "C" fn batch_free(zone: Zone, pointers: *mut Pointer, count: c_uint) {
    // SAFETY: `pointers` is a writable array of `count` entries, each null or a live block.
    unsafe { BATCH_FREE.get()(zone, pointers, replacements::free_pool_blocks(pointers, count)) }
}

unsafe extern "C" fn free(zone: Zone, pointer: Pointer) {
    // SAFETY: `pointer` is null or a live block of the pool or of `zone`, and is not used again.
    unsafe {
        match malloc_api::is_pool_pointer(pointer) {
            true => replacements::free(pointer),
            false => FREE.get()(zone, profile::record_free(pointer)),
        }
    }
}

unsafe extern "C" fn free_sized(zone: Zone, pointer: Pointer, size: usize) {
    // SAFETY: `pointer` is null or a live block of the pool or of `zone`, and is not used again.
    unsafe {
        match malloc_api::is_pool_pointer(pointer) {
            true => replacements::free(pointer),
            false => FREE_SIZED.get()(zone, profile::record_free(pointer), size),
        }
    }
}

unsafe extern "C" fn realloc(zone: Zone, pointer: Pointer, size: usize) -> Pointer {
    // SAFETY: `pointer` is null or a live block of the pool or of `zone`, and is not used again.
    unsafe {
        match malloc_api::is_pool_pointer(pointer) {
            true => replacements::realloc(pointer, size),
            false => REALLOC.get()(zone, profile::record_free(pointer), size),
        }
    }
}
