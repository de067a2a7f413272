//! Checks that released pages leave the process's footprint, and count again when they are reused.

use anyhow::{Result, ensure};

use super::heap::{FilledBlock, Heap};
use super::malloc_api;
use super::outcome::Outcome;
use crate::os::system;
use crate::{measure, text};

const BLOCK_BYTES: usize = 512;
const HEAP_BYTES: u64 = 64 << 20;
/// One block in each MiB stays live. The pool then cannot unmap whole chunks, and has to release
/// the pages around each survivor with `madvise`.
const SURVIVOR_STRIDE: usize = (1 << 20) / BLOCK_BYTES;
/// Allows for metadata, thread caches and the survivors' pages.
const MIN_CHANGE_BYTES: u64 = HEAP_BYTES / 4 * 3;

pub fn check_release(heap: Heap) -> Result<Outcome> {
    check_fill_and_release(heap, || Ok(()))
}

/// On macOS, `MADV_FREE_REUSABLE` has no effect on pages that a fork has shared.
pub fn check_release_after_fork(heap: Heap) -> Result<Outcome> {
    check_fill_and_release(heap, || malloc_api::run_in_child(|| Ok(Outcome::Passed)))
}

fn check_fill_and_release(heap: Heap, on_full: fn() -> Result<()>) -> Result<Outcome> {
    let get_footprint = || measure::get_own_bytes().unwrap_or(0);
    if get_footprint() == 0 {
        return Ok(Outcome::Skipped("the system reports no footprint".into()));
    }
    let mut survivors = Vec::new();
    for _ in 0..2 {
        let empty = get_footprint();
        let blocks =
            (0..HEAP_BYTES as usize / BLOCK_BYTES).map(|_| FilledBlock::new(BLOCK_BYTES, 1));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        heap.check_owner(true, blocks[0].start, "malloc")?;
        let full = get_footprint();
        on_full()?;
        for (index, block) in blocks.into_iter().enumerate() {
            if index.is_multiple_of(SURVIVOR_STRIDE) {
                survivors.push(block)
            } else {
                block.free()?
            }
        }
        system::release_free_memory();
        let after = get_footprint();
        let [total, from, to, back] =
            [HEAP_BYTES, empty, full, after].map(|n| text::format_bytes(n as f64));
        ensure!(
            !heap.has_pool() || full >= empty.max(after) + MIN_CHANGE_BYTES,
            "filling and freeing {total} took the footprint from {from} to {to}, and then to {back}"
        );
    }
    survivors.into_iter().try_for_each(FilledBlock::free).map(|()| Outcome::Passed)
}
