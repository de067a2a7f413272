//! Large blocks whose pages the program has remapped, or excluded from `fork`. glibc would undo
//! those changes by unmapping the block in `free`, so the pool replaces its pages there.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_pool::Os;

use super::memory;
use crate::POOL;
use crate::forwarded::MIN_MAPPING_SIZE;
use crate::os::system::System;

/// While it is `false`, watched blocks have had only their protection changed.
static HAS_CHANGED_ANY: AtomicBool = AtomicBool::new(false);

/// Watches the block that contains `start`, if there is one of at least `MIN_MAPPING_SIZE` bytes.
#[inline]
pub fn on_change(start: *const c_void) {
    if POOL.arena().find_block(start.addr()).is_some_and(|block| block.len() >= MIN_MAPPING_SIZE) {
        HAS_CHANGED_ANY.store(true, Relaxed);
        POOL.arena().set_watched(start.addr(), true);
    }
}

/// Replaces the pages of a watched block if they may have changed, and returns whether it did.
///
/// # Safety
/// The range is pool memory that is not in use.
pub(crate) unsafe fn replace(start: *mut u8, bytes: usize) -> bool {
    let is_needed = bytes >= MIN_MAPPING_SIZE && HAS_CHANGED_ANY.load(Relaxed);
    // SAFETY: the range is pool memory that is not in use.
    is_needed && unsafe { memory::remap(start, bytes, System.config()) }
}
