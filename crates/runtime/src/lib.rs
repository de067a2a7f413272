//! The process-wide pool, bound to the OS's memory and threads.
//! It neither interposes nor forwards: `None` tells the caller to use another allocator.

#![no_std]

pub mod alloc;
pub mod errno;
pub mod fork;
pub mod forwarded;
pub mod guard_pages;
mod init;
mod os;
pub mod output;
mod thread;
pub mod zero;

pub use init::{Options, start};
#[cfg(target_os = "macos")]
pub use os::process;
#[cfg(target_os = "linux")]
pub use os::{
    changed_pages, memory::is_sandboxed, memory::on_mlockall, memory::on_sandbox_entry,
    tunables::read_malloc_tunable,
};
pub use os::{now_ms, page_size};
pub use thread::{CacheMode, allocate_cached, current_bins, empty_cache, free, set_countdown_hook};
pub use tinymemmgr_pool::{Bins, Block, Class, Usage, hash_index};

pub type Pool = tinymemmgr_pool::Pool<os::system::System>;

/// Only this crate may call its mutating methods.
pub static POOL: Pool = Pool::new(os::system::System);
