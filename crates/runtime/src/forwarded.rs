//! Wraps the calls that go to the system allocator, so that the pool can make way for its blocks.

use core::ffi::c_void;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use tinymemmgr_pool::{Class, hash_index};

use crate::os::system;
use crate::{POOL, errno, thread};

/// glibc's initial `M_MMAP_THRESHOLD`. A block is *large* if its mapping would have at least this size.
pub const MIN_MAPPING_SIZE: usize = 128 << 10;
/// glibc maps a request if its size plus up to this many bytes reaches the threshold.
pub const MAX_OVERHEAD: usize = 24;
/// A larger block is often a reservation that the program hardly touches.
const MAX_DENSE_SIZE: usize = 64 << 20;
const PAGE_SIZE: usize = 4096;
/// An entry has a page count below this bit, and the rest of an address from it on.
const SIZE_BITS: u32 = 20;

/// A direct-mapped table of the large blocks. A collision evicts a block, which then no longer counts.
/// The system allocator cannot be asked for sizes: it may have no such function.
static LARGE_BLOCKS: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

/// Calls `request`, which allocates `size` bytes.
#[inline(always)]
pub fn allocate(size: usize, request: impl Fn() -> *mut c_void) -> *mut c_void {
    allocate_in_place_of(0, size, request)
}

/// Calls `request`, which resizes `old` to `size` bytes.
#[inline(always)]
pub fn reallocate(old: *mut c_void, size: usize, request: impl Fn() -> *mut c_void) -> *mut c_void {
    let old_size = remove_block(old).unwrap_or(0);
    // Null is no failure for a size of 0, and a retry would free `old` twice.
    if size == 0 { request() } else { allocate_in_place_of(old_size, size, request) }
}

/// Called before `block` is freed. Returns the size of its mapping if it is a known large block.
#[inline(always)]
pub fn record_free(block: *mut c_void) -> Option<usize> {
    remove_block(block)
        .inspect(|&size| POOL.lower_peak(if size > MAX_DENSE_SIZE { size } else { 0 }))
}

#[inline(always)]
fn remove_block(block: *mut c_void) -> Option<usize> {
    let (entry, key) = get_entry(block);
    let size = (entry.load(Relaxed) >> SIZE_BITS == key >> SIZE_BITS)
        .then(|| get_size(entry.swap(0, Relaxed)))?;
    POOL.resize_external_block(size, 0);
    Some(size)
}

/// If the request fails while the pool has unused address space, which a resource limit may count, the
/// pool unmaps it and the request is repeated.
#[inline(always)]
fn allocate_in_place_of(
    old_size: usize,
    size: usize,
    request: impl Fn() -> *mut c_void,
) -> *mut c_void {
    let mut block = request();
    if block.is_null() && shrink_pool_for(size) {
        block = request();
    }
    if size > Class::MAX_TINY_SIZE && !block.is_null() {
        record_allocation(block, size, old_size);
    }
    block
}

#[inline(never)]
fn record_allocation(block: *mut c_void, size: usize, old_size: usize) {
    let page_count = (size + MAX_OVERHEAD).div_ceil(PAGE_SIZE).min((1 << SIZE_BITS) - 1);
    let (size, (entry, key)) = (page_count * PAGE_SIZE, get_entry(block));
    if size < MIN_MAPPING_SIZE {
        thread::with_caller(|caller| POOL.tick(0, caller));
    } else {
        let evicted_size = get_size(entry.swap(key | page_count as u64, Relaxed));
        POOL.resize_external_block(evicted_size, size);
        thread::with_cache(|caller| POOL.tick(size.saturating_sub(old_size), caller));
    }
}

#[inline(always)]
fn get_entry(block: *mut c_void) -> (&'static AtomicU64, u64) {
    (
        &LARGE_BLOCKS[hash_index(block.addr(), LARGE_BLOCKS.len())],
        block.addr() as u64 >> 4 << SIZE_BITS,
    )
}

fn get_size(entry: u64) -> usize {
    entry as usize % (1 << SIZE_BITS) * PAGE_SIZE
}

/// Leaves the pool alone if all its unused address space would not make the request succeed.
#[cold]
fn shrink_pool_for(size: usize) -> bool {
    let unused = POOL.arena().length().saturating_sub(POOL.usage().held_bytes as usize);
    let could_help = || size <= unused || size < 1 << 47 && system::can_map(size - unused);
    let shrink = |caller| {
        POOL.empty_cache(caller);
        POOL.shrink(true)
    };
    errno::get() == libc::ENOMEM && could_help() && thread::with_caller(shrink) == Some(true)
}
