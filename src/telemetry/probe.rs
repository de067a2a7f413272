//! Lets a program or a test prove that the pool serves it, without leaving the fast paths.
//! Look these up with `dlsym`.

use core::ffi::{c_int, c_void};

use tinymemmgr_runtime::POOL;

use crate::profile;

/// Returns 1 if a pool block starts at `address`, which may be any value. A sampled block counts as
/// the pool block that it replaces.
#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_injected_owns(address: *const c_void) -> c_int {
    (POOL.block_size_at(address.addr()) > Some(0) || profile::is_sampled_block(address)).into()
}

/// How many blocks the pool has handed to threads. Reuse within a thread's cache is not counted.
#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_injected_served() -> u64 {
    POOL.usage().served_blocks
}

/// The bytes of the pool's pages that are in memory.
#[unsafe(no_mangle)]
pub extern "C" fn tinymemmgr_injected_resident() -> usize {
    POOL.resident_bytes()
}
