//! Detection of double frees, invalid frees and writes after free.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tinymemmgr_pool::{Block, Class, Config, HeapError, HeapErrorKind};

use crate::model::fake_os::{FakeOs, LINUX};
use crate::model::{CallPath, LiveBlock, Model};

const SIZE: usize = 48;

fn allocate(model: &mut Model, path: CallPath) -> LiveBlock {
    model.allocate(path, SIZE, 16).unwrap()
}

fn allocate_and_free(model: &mut Model, path: CallPath) -> Block {
    let live = allocate(model, path);
    let block = live.block;
    model.free(path, live);
    block
}

#[track_caller]
fn assert_aborts(kind: HeapErrorKind, block: Block, misuse: impl FnOnce()) {
    let payload = catch_unwind(AssertUnwindSafe(misuse)).expect_err("the pool did not abort");
    let expected = HeapError { kind, address: block.addr().get(), block_size: SIZE };
    assert_eq!(payload.downcast_ref(), Some(&expected));
}

/// Frees `block`, and drains all caches so that it reaches its bitmap.
fn free_and_drain(model: &mut Model, path: CallPath, block: Block) {
    // SAFETY: the test does not access `block` again.
    unsafe { model.free_unchecked(path, block) };
    model.drain_and_check();
}

#[test]
fn immediate_double_free_aborts_in_free() {
    for path in [CallPath::Cache(0), CallPath::NoCache, CallPath::Signal] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        let block = allocate_and_free(&mut model, path);
        // SAFETY: the test does not access `block` again.
        assert_aborts(HeapErrorKind::DoubleFree, block, || unsafe {
            model.free_unchecked(path, block)
        });
    }
}

#[test]
fn double_free_from_another_caller_aborts_at_bitmap() {
    for path in [CallPath::Cache(1), CallPath::NoCache, CallPath::Signal] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        let _slab_keepalive = allocate(&mut model, CallPath::NoCache);
        let block = allocate_and_free(&mut model, CallPath::Cache(0));
        assert_aborts(HeapErrorKind::DoubleFree, block, || free_and_drain(&mut model, path, block));
    }
}

#[test]
fn interior_pointer_aborts_in_free() {
    for path in [CallPath::Cache(0), CallPath::NoCache, CallPath::Signal] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        let interior = allocate(&mut model, path).block.map_addr(|start| start.saturating_add(16));
        // SAFETY: the test does not access `interior` again.
        let free = || unsafe { model.free_unchecked(path, interior) };
        assert_aborts(HeapErrorKind::InvalidFree, interior, free);
    }
}

#[test]
fn poison_detects_write_after_free_at_any_offset() {
    for offset in 0..SIZE {
        let os = FakeOs::new(Config { poison: true, release_delay_ms: Some(u32::MAX), ..LINUX });
        let mut model = Model::new(&os);
        let block = allocate_and_free(&mut model, CallPath::NoCache);
        // SAFETY: `offset < SIZE`, and the freed block's page is still mapped.
        unsafe { block.add(offset).write(0) };
        assert_aborts(HeapErrorKind::WriteAfterFree, block, || {
            _ = allocate(&mut model, CallPath::NoCache)
        });
    }
}

#[test]
fn writes_after_free_do_not_corrupt_metadata() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    for _ in 0..3 {
        let live: Vec<_> = (0..5000).map(|_| allocate(&mut model, CallPath::Cache(0))).collect();
        for live in live {
            let block = live.block;
            model.free(CallPath::Cache(0), live);
            // SAFETY: `block` has `SIZE` bytes, and its page is still mapped.
            unsafe { block.write_bytes(0xff, SIZE) };
        }
        model.audit();
    }
    model.drain_and_check();
}

#[test]
fn double_free_after_20_other_frees_is_detected_94_percent_of_the_time() {
    let (os, mut random, path) =
        (FakeOs::new(LINUX), fastrand::Rng::with_seed(1), CallPath::Cache(0));
    let mut model = Model::new(&os);
    let sizes = (0..60_000).map(|_| random.usize(1..500));
    let mut heap: Vec<_> = sizes.map(|size| model.allocate(path, size, 16).unwrap()).collect();
    random.shuffle(&mut heap);
    let mut is_caught = || {
        let live = heap.pop().unwrap();
        let (block, class) = (live.block, Class::for_size(live.size).unwrap());
        model.free(path, live);
        model.free_all(path, heap.split_off(heap.len() - 20));
        // SAFETY: the test does not access `block` again.
        let free_again = AssertUnwindSafe(|| unsafe { model.free_unchecked(path, block) });
        let is_caught = catch_unwind(free_again).is_err();
        if !is_caught {
            // Remove the duplicate from the cache.
            assert_eq!(model.pop_unchecked(0, class), Some(block));
        }
        is_caught
    };
    let caught = (0..2000).filter(|_| is_caught()).count();
    assert!(caught >= 1880, "{caught} of 2000");
}

#[test]
fn cross_thread_reuse_is_not_reported_as_double_free() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    for size in [16, SIZE, 20_000, Class::MAX_SIZE] {
        for _ in 0..500 {
            let live = model.allocate(CallPath::Cache(0), size, 16).unwrap();
            model.free(CallPath::Cache(1), live);
        }
    }
    model.drain_and_check();
}

#[test]
fn reentrant_free_preserves_contents_of_smallest_block() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let live = model.allocate(CallPath::NoCache, 4, 4).unwrap();
    // SAFETY: the block has 4 aligned bytes, and its page stays mapped after the free.
    unsafe {
        let (word, contents) = (live.block.cast::<u32>(), live.block.cast::<u32>().read());
        model.free(CallPath::Signal, live);
        assert_eq!(word.read(), contents);
    }
    model.drain_and_check();
}

#[test]
fn immediate_double_free_aborts_throughout_bulk_free() {
    let os = FakeOs::new(LINUX);
    let mut model = Model::new(&os);
    let blocks: Vec<_> = (0..40_000).map(|_| allocate(&mut model, CallPath::Cache(0))).collect();
    for live in blocks {
        let block = live.block;
        model.free(CallPath::Cache(0), live);
        // SAFETY: the test does not access `block` again.
        let free_again = || unsafe { model.free_unchecked(CallPath::Cache(0), block) };
        assert_aborts(HeapErrorKind::DoubleFree, block, free_again);
    }
}

#[test]
fn large_block_misuse_aborts() {
    for (size, offset, kind) in [
        (1 << 20, 0, HeapErrorKind::DoubleFree),
        (9 << 20, 0, HeapErrorKind::DoubleFree),
        (1 << 20, 16 << 10, HeapErrorKind::InvalidFree),
        (9 << 20, 16, HeapErrorKind::InvalidFree),
    ] {
        let os = FakeOs::new(LINUX);
        let mut model = Model::new(&os);
        let live = model.allocate(CallPath::Cache(0), size, 16).unwrap();
        let block = live.block.map_addr(|address| address.saturating_add(offset));
        if offset == 0 {
            model.free(CallPath::Cache(0), live);
        }
        // SAFETY: the test does not access `block` again.
        let free = AssertUnwindSafe(|| unsafe { model.free_unchecked(CallPath::Cache(0), block) });
        let expected = HeapError { kind, address: block.addr().get(), block_size: 0 };
        assert_eq!(catch_unwind(free).unwrap_err().downcast_ref(), Some(&expected));
    }
}
