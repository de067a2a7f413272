//! Apple's allocator, as a fallback.
//!
//! From macOS 14 some of its functions call others through the interpose table: `reallocf`, the typed forms
//! and those with options. The plain and zone functions here call none, so forwarding cannot loop.

use core::ffi::{c_uint, c_void};
use core::ptr::{dangling_mut, null_mut};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use mach2::kern_return::{KERN_SUCCESS, kern_return_t};
use mach2::port::mach_port_t;
use mach2::traps::mach_task_self;

use crate::malloc_api::{Fallback, Pointer};

/// A `malloc_zone_t *` that the program has passed in.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Zone(pub *mut c_void);

unsafe extern "C" {
    pub safe fn aligned_alloc(alignment: usize, size: usize) -> Pointer;
    pub safe fn valloc(size: usize) -> Pointer;
    pub safe fn malloc_good_size(size: usize) -> usize;
    pub safe fn malloc_default_zone() -> Zone;
    pub fn malloc_zone_register(zone: Zone);
    pub fn malloc_zone_unregister(zone: Zone);
    fn malloc_get_all_zones(
        task: mach_port_t,
        reader: *const c_void,
        zones: *mut *const Zone,
        count: *mut c_uint,
    ) -> kern_return_t;
    fn malloc_zone_malloc(zone: Zone, size: usize) -> Pointer;
    fn malloc_zone_calloc(zone: Zone, count: usize, size: usize) -> Pointer;
    fn malloc_zone_realloc(zone: Zone, pointer: Pointer, size: usize) -> Pointer;
    fn malloc_zone_free(zone: Zone, pointer: Pointer);
    pub fn malloc_zone_memalign(zone: Zone, alignment: usize, size: usize) -> Pointer;
    pub fn malloc_zone_valloc(zone: Zone, size: usize) -> Pointer;
    pub fn malloc_zone_batch_free(zone: Zone, pointers: *mut Pointer, count: c_uint);
}

/// The zone to which the default zone forwards.
pub fn get_first_zone() -> Option<Zone> {
    let (mut zones, mut count) = (core::ptr::null(), 0);
    // SAFETY: with a null `reader` the call returns this process's own table, which is never unmapped.
    unsafe {
        let status = malloc_get_all_zones(mach_task_self(), null_mut(), &mut zones, &mut count);
        (status == KERN_SUCCESS && count > 0).then(|| zones.read())
    }
}

/// The untyped form, which every system with a typed one has. It may call a zone function through
/// the interpose table, but passes the first zone, so that call is neither pooled nor counted again.
///
/// # Safety
/// The zone is null or live.
pub unsafe fn malloc_with_options(
    zone: Zone,
    alignment: usize,
    size: usize,
    options: u64,
) -> Pointer {
    type Original = unsafe extern "C" fn(Zone, usize, usize, u64) -> Pointer;
    unsafe extern "C" {
        /// The public and the private name. They are weak imports, which only the C table can make.
        safe static tinymemmgr_originals_with_options: [Option<Original>; 2];
    }
    let original = tinymemmgr_originals_with_options.into_iter().flatten().next();
    // SAFETY: `zone` is null or live.
    original.map_or(null_mut(), |original| unsafe { original(zone, alignment, size, options) })
}

/// Until it is set, an address that no zone has.
static DEFAULT_ZONE: AtomicPtr<c_void> = AtomicPtr::new(dangling_mut());

impl Zone {
    /// Lets the pool serve requests that name this zone.
    pub fn set_as_default(self) {
        DEFAULT_ZONE.store(self.0, Relaxed);
    }

    /// Only the default zone's requests may be pooled: destroying any other must free its blocks.
    #[inline(always)]
    pub fn is_default(self) -> bool {
        self.0 == DEFAULT_ZONE.load(Relaxed)
    }
}

/// libmalloc's functions that have no zone parameter.
#[derive(Clone, Copy)]
pub struct Plain;

impl Plain {
    pub fn memalign(self, alignment: usize, size: usize) -> Pointer {
        let mut block = null_mut();
        // SAFETY: `block` is writable, and stays null on failure.
        unsafe { libc::posix_memalign(&raw mut block, alignment, size) };
        block
    }
}

impl Fallback for Plain {
    fn malloc(self, size: usize) -> Pointer {
        // SAFETY: the function has no preconditions.
        unsafe { libc::malloc(size) }
    }

    fn calloc(self, count: usize, size: usize) -> Pointer {
        // SAFETY: the function has no preconditions.
        unsafe { libc::calloc(count, size) }
    }

    unsafe fn realloc(self, pointer: Pointer, size: usize) -> Pointer {
        // SAFETY: `pointer` is null or a live block of this allocator, and is not used again.
        unsafe { libc::realloc(pointer, size) }
    }

    unsafe fn free(self, pointer: Pointer) {
        // SAFETY: `pointer` is null or a live block of this allocator, and is not used again.
        unsafe { libc::free(pointer) }
    }

    unsafe fn usable_size(self, pointer: Pointer) -> usize {
        // SAFETY: `malloc_size` accepts any address.
        unsafe { libc::malloc_size(pointer) }
    }
}

impl Fallback for Zone {
    fn malloc(self, size: usize) -> Pointer {
        // SAFETY: the program passed this zone to a function that requires it to be live.
        unsafe { malloc_zone_malloc(self, size) }
    }

    fn calloc(self, count: usize, size: usize) -> Pointer {
        // SAFETY: the program passed this zone to a function that requires it to be live.
        unsafe { malloc_zone_calloc(self, count, size) }
    }

    unsafe fn realloc(self, pointer: Pointer, size: usize) -> Pointer {
        // SAFETY: `pointer` is null or a live block of this allocator, and is not used again.
        unsafe { malloc_zone_realloc(self, pointer, size) }
    }

    unsafe fn free(self, pointer: Pointer) {
        // SAFETY: `pointer` is null or a live block of this allocator, and is not used again.
        unsafe { malloc_zone_free(self, pointer) }
    }

    unsafe fn usable_size(self, pointer: Pointer) -> usize {
        // SAFETY: `malloc_size` accepts any address.
        unsafe { Plain.usable_size(pointer) }
    }
}
