//! Restores the pages of blocks that are freed while protected, as fiber stacks with guard pages are.
//!
//! That is a bug in the program, but the system allocator masks it whenever it unmaps the block. The
//! pool would reuse the protected page, so it restores the protection in `free`.

use core::ffi::{c_int, c_void};

use crate::{Block, POOL, errno, os};

const READ_AND_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Watches the block that contains `start`, if any, when `protection` denies reads or writes.
#[inline]
pub fn on_mprotect(start: *const c_void, protection: c_int) {
    if protection & READ_AND_WRITE != READ_AND_WRITE {
        POOL.arena().set_watched(start.addr(), true);
    }
}

/// Called for each pool block that is freed on the slow path.
#[inline(always)]
pub(crate) fn restore_if_watched(block: Block) {
    let address = block.addr().get();
    if POOL.arena().is_watched(address) {
        POOL.arena().set_watched(address, false);
        restore_pages(block.as_ptr(), POOL.block_size_at(address).unwrap_or(0));
    }
}

/// Restores the pages that lie wholly inside the block. Pages shared with a neighbour are unchanged.
#[cold]
fn restore_pages(block: *mut u8, size: usize) {
    let (end, page_size) = (block.addr() + size, os::page_size());
    let pages = block.addr().next_multiple_of(page_size)..end - end % page_size;
    let (start, bytes) = (block.with_addr(pages.start), pages.len());
    errno::preserve(|| {
        // SAFETY: the pages lie wholly inside `block`, which the program has freed.
        #[cfg(target_os = "linux")]
        if unsafe { os::changed_pages::replace(start, bytes) } {
            return;
        }
        if bytes > 0 {
            os::memory::protect(start, bytes, READ_AND_WRITE);
        }
    });
}
