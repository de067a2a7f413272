//! Detects an allocator that the program has made its default zone. The program may pass any block from
//! `malloc` to that allocator's own API, such as jemalloc's `sdallocx`, so the pool must serve none.

use core::ffi::CStr;

use tinymemmgr_protocol::modules::is_apple_library;
use tinymemmgr_protocol::record::State;

use super::libmalloc::{self, Zone};
use super::zone::Callbacks;
use crate::limits;
use crate::telemetry::record;

define_table_symbols!(zone_unregister);

/// Whether the zone that serves `malloc` is implemented outside Apple's libraries.
pub fn has_own_allocator() -> bool {
    let Some(zone) = libmalloc::get_first_zone() else { return false };
    // SAFETY: a registered zone is live and has a `size`, and `dladdr` only compares the address.
    unsafe {
        let mut image: libc::Dl_info = core::mem::zeroed();
        libc::dladdr((*zone.0.cast::<Callbacks>()).size as *const _, &raw mut image) != 0
            && !image.dli_fname.is_null()
            && !is_apple_library(CStr::from_ptr(image.dli_fname).to_bytes())
    }
}

/// A zone becomes the default when the first one is unregistered, which a program's initializers do
/// after ours has run. Blocks that the pool has already served are still freed to it.
unsafe extern "C" fn zone_unregister(zone: Zone) {
    // SAFETY: the caller passes a live zone, as `malloc_zone_unregister` requires.
    unsafe { libmalloc::malloc_zone_unregister(zone) };
    if has_own_allocator() {
        limits::disable_all();
        record::set_state(State::OwnAllocator);
    }
}
