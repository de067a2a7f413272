//! Checks of the standard `malloc` API.

use std::collections::HashSet;
use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr, thread};

use anyhow::{Result, anyhow, bail, ensure};

use super::heap::{FilledBlock, Heap, Pointer, is_filled_with};
use super::outcome::{Outcome, TIMEOUT_SECONDS};
use crate::os::system;

const SIZES: [usize; 6] = [1, 24, 100, 1000, 3000, 8000];
/// Larger than any block that the pool serves: 32 MiB on Linux, and 256 KiB on macOS.
pub const FOREIGN_SIZE: usize = if cfg!(target_os = "linux") { 33 << 20 } else { 1 << 20 };

pub fn check_small_blocks(heap: Heap) -> Result<Outcome> {
    for size in SIZES {
        // SAFETY: each block is newly allocated with the size that is accessed, and is freed once.
        unsafe {
            let block =
                FilledBlock::adopt(heap.malloc_pooled(size)?, size, 1)?.resize(size + 100)?;
            heap.check_owner(true, block.start, "realloc")?;
            block.free()?;
            FilledBlock::new(size, 2)?.free()?;
            let zeroed = heap.check_owner(true, black_box(libc::calloc(1, size)), "calloc")?;
            ensure!(is_filled_with(zeroed, size, 0), "a block from calloc is not zero");
            let mut aligned = ptr::null_mut();
            libc::posix_memalign(&mut aligned, 64, size);
            let aligned = heap.check_owner(true, aligned, "posix_memalign")?;
            ensure!(aligned.addr() % 64 == 0, "a block from posix_memalign is not aligned");
            libc::free(zeroed);
            libc::free(aligned);
        }
    }
    free_all(allocate_batch(0)?)
}

pub fn check_foreign_blocks(heap: Heap) -> Result<Outcome> {
    let grown = FilledBlock::new(100, 1)?.resize(FOREIGN_SIZE)?;
    heap.check_owner(false, grown.start, "a large realloc")?;
    grown.resize(100)?.free()?;
    // SAFETY: `system::allocate_foreign` returns new blocks of the system allocator.
    unsafe { check_blocks_are_returned(heap, |size| system::allocate_foreign(size)) }
}

/// Checks that `allocate` gets freed blocks back, by reusing one within 50,000 calls.
///
/// # Safety
/// `allocate` returns null, or a new block of the requested size that `free` accepts.
pub unsafe fn check_blocks_are_returned(
    heap: Heap,
    allocate: impl Fn(usize) -> Pointer,
) -> Result<Outcome> {
    // SAFETY: `allocate` returns null or a new 500-byte block that `free` accepts.
    let allocate_block = || unsafe {
        FilledBlock::adopt(heap.check_owner(false, allocate(500), "the system")?, 500, 1)
    };
    allocate_block()?.resize(5000)?.free()?;
    let mut seen = HashSet::new();
    for _ in 0..50_000 {
        let block = allocate_block()?;
        let is_new = seen.insert(block.start);
        block.free()?;
        if !is_new {
            return Ok(Outcome::Passed);
        }
    }
    bail!("the system never got a freed block back")
}

/// The second round's threads free the blocks of the first round's.
pub fn check_threads(heap: Heap) -> Result<Outcome> {
    let mut batches: Vec<_> = (0..4).map(|_| Vec::new()).collect();
    for _ in 0..2 {
        let start = |(seed, previous)| {
            thread::Builder::new()
                .spawn(move || free_all(previous).and_then(|_| allocate_batch(seed)))
        };
        let workers = (0..).zip(batches).map(start).collect::<io::Result<Vec<_>>>()?;
        batches =
            workers.into_iter().map(|worker| flatten_join(worker.join())).collect::<Result<_>>()?;
    }
    // A contended call may be forwarded, so ownership is checked on a thread that runs alone.
    flatten_join(thread::Builder::new().spawn(move || check_small_blocks(heap))?.join())?;
    free_all(batches.into_iter().flatten())
}

/// Another thread is allocating at each fork.
pub fn check_fork(heap: Heap) -> Result<Outcome> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let mut inherited = allocate_batch(0)?;
    run_in_child(|| check_small_blocks(heap))?;
    let busy = thread::Builder::new().spawn(|| {
        while !IS_DONE.load(Relaxed) {
            free_all(allocate_batch(1)?)?;
        }
        Ok(())
    })?;
    for _ in 0..3 {
        run_in_child(|| free_all(inherited.drain(..).chain(allocate_batch(2)?)))?;
    }
    IS_DONE.store(true, Relaxed);
    flatten_join(busy.join())?;
    free_all(inherited)
}

pub fn run_in_child(work: impl FnOnce() -> Result<Outcome>) -> Result<()> {
    let mut status = 0;
    // SAFETY: the only lock that the child can take is in the allocator under test.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(TIMEOUT_SECONDS);
            libc::_exit(work().inspect_err(|error| eprintln!("{error:#}")).is_err().into());
        }
        ensure!(child > 0 && libc::waitpid(child, &mut status, 0) > 0, io::Error::last_os_error());
    }
    let status = ExitStatus::from_raw(status);
    ensure!(status.success(), "the child of a fork ended with {status}");
    Ok(())
}

pub fn flatten_join<T>(result: thread::Result<Result<T>>) -> Result<T> {
    result.map_err(|_| anyhow!("a thread panicked"))?
}

/// Allocates enough blocks for the thread to get a cache, each filled with a different byte.
fn allocate_batch(seed: u8) -> Result<Vec<FilledBlock>> {
    let bytes = (0..=u8::MAX).map(|byte| byte.wrapping_add(seed));
    SIZES.into_iter().cycle().zip(bytes).map(|(size, byte)| FilledBlock::new(size, byte)).collect()
}

fn free_all(blocks: impl IntoIterator<Item = FilledBlock>) -> Result<Outcome> {
    blocks.into_iter().try_for_each(FilledBlock::free).map(|()| Outcome::Passed)
}
