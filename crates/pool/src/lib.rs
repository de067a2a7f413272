//! An allocator that is independent of `malloc` and of any operating system.
//!
//! Each module uses only those listed before it:
//!
//! | Module | Responsibility |
//! |---|---|
//! | `os`, `time`, `bits` | The OS interface; timestamps; bit masks |
//! | `meter` | One thread's accounts of bytes and of background work |
//! | `class` | Size classes and slab layouts |
//! | `chunk` | The descriptors of a 1 MiB chunk, and the chunk search index |
//! | `arena` | The address range, its side tables and its growth |
//! | `pages` | Page states; committing, discarding and advising pages |
//! | `page_heap` | Allocating runs of units |
//! | `poison`, `slab` | The fill pattern of checked mode; one slab's bitmap and lock |
//! | `heap` | Refilling and flushing batches of blocks |
//! | `large` | Blocks that are runs of units |
//! | `purge` | Selecting idle pages to return to the OS |
//! | `bins`, `budget`, `cache` | One thread's cache: fast paths, capacity limit, slow paths |
//! | `registry` | The table of all thread caches |
//! | `scan`, `maintenance` | Background work; which slow paths do it |
//! | `pool` | The public interface |
//! | `audit` | The invariant checker, for tests |
//!
//! # Suspended threads and signal handlers
//!
//! 1. Locks are only tried. On contention a thread uses another slab, bypasses its cache, or fails
//!    the allocation. A free needs no lock.
//! 2. So a thread may be suspended permanently at any instruction. That leaks only what it holds: its
//!    cache, the slabs and free units of one chunk, one large block's units, or the arena's growth lock.
//! 3. A handler that interrupts a slow path may call [`Pool::free_reentrant`]. It must not access the
//!    interrupted thread's bins, so the caller clears its pointer to them during every slow path.
//! 4. A handler that interrupts a fast path may allocate and free blocks of any other class. Collection
//!    changes only a bin's `low_water_address` and `end`, never its `top` or its storage.
//! 5. A handler must not use the class that it interrupted, nor call [`Pool::empty_cache`].

#![no_std]

mod arena;
#[cfg(feature = "audit")]
mod audit;
mod bins;
mod bits;
mod budget;
mod cache;
mod chunk;
mod class;
mod heap;
mod large;
mod maintenance;
mod meter;
mod os;
mod page_heap;
mod pages;
mod poison;
mod pool;
mod purge;
mod registry;
mod scan;
mod slab;
mod time;

pub use arena::{Arena, SlabOffset};
#[cfg(feature = "audit")]
pub use audit::Audit;
pub use bins::Bins;
pub use bits::hash_index;
pub use budget::CACHE_BUDGET_BYTES;
pub use chunk::{CHUNK_SIZE, UNIT_SIZE};
pub use class::Class;
pub use heap::{Stripe, Usage};
pub use large::zero_pages;
pub use os::{Advice, Config, HUGE_PAGE_SIZE, HeapError, HeapErrorKind, Mapping, Os};
pub use pool::{Caller, Pool};
pub use registry::ThreadEntry;

/// The address of a block.
pub type Block = core::ptr::NonNull<u8>;
