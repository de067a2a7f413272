//! Races between threads. In addition to the checks in `Program`, loom reports any data race on
//! lock-protected state or on a block's first word.

use std::rc::Rc;

use tinymemmgr_pool::{Block, CHUNK_SIZE, Class};

use crate::explore::{explore, spawn};
use crate::fake_os::LINUX;
use crate::program::{NO_CACHE, Program};

/// Two blocks of this size fill a slab.
const HALF_UNIT: usize = 8192;
const WHOLE_UNIT: usize = 16384;

/// Runs `first` and `second` concurrently, each with one of a slab's two blocks.
fn race(preemptions: usize, first: fn(&Program, Block), second: fn(&Program, Block)) {
    explore(preemptions, move || {
        let program = Program::new(LINUX);
        let blocks = [(); 2].map(|()| program.allocate(NO_CACHE, HALF_UNIT));
        let other = spawn(&program, move |program| first(program, blocks[0]));
        second(&program, blocks[1]);
        other.join();
        finish_and_check(&program);
    });
}

fn finish_and_check(program: &Rc<Program>) {
    loom::stop_exploring();
    core::stop_tracking();
    program.check_invariants();
}

fn free(program: &Program, block: Block) {
    program.free(NO_CACHE, block);
}

#[test]
fn two_threads_free_the_last_blocks_of_a_slab() {
    race(4, free, free);
}

#[test]
fn free_races_with_refill() {
    race(4, free, |program, _| _ = program.allocate(NO_CACHE, HALF_UNIT));
}

#[test]
fn free_races_with_slab_reuse_by_another_class() {
    race(4, free, |program, block| {
        free(program, block);
        program.allocate(NO_CACHE, WHOLE_UNIT);
    });
}

#[test]
fn purge_races_with_free() {
    race(3, free, |program, block| {
        free(program, block);
        program.pool.release_all();
    });
}

#[test]
fn purge_races_with_refill() {
    race(
        3,
        |program, _| _ = program.allocate(NO_CACHE, HALF_UNIT),
        |program, block| {
            free(program, block);
            program.pool.release_all();
        },
    );
}

#[test]
fn two_threads_grow_the_arena() {
    explore(2, || {
        let program = Program::new(LINUX);
        let allocate = |program: &Program| _ = program.allocate(NO_CACHE, Class::MAX_SIZE);
        (0..3).for_each(|_| allocate(&program));
        let other = spawn(&program, allocate);
        allocate(&program);
        other.join();
        finish_and_check(&program);
    });
}

/// Runs `operation` while another thread claims a block that spans two chunks, all of them mapped.
fn race_with_large_block(operation: fn(&Program)) {
    explore(2, move || {
        let program = Program::new(LINUX);
        free(&program, program.allocate(NO_CACHE, 3 * CHUNK_SIZE));
        program.allocate(NO_CACHE, 46 * WHOLE_UNIT);
        let other = spawn(&program, |program| _ = program.allocate(NO_CACHE, 19 * WHOLE_UNIT));
        operation(&program);
        other.join();
        finish_and_check(&program);
    });
}

#[test]
fn two_threads_claim_large_blocks_across_chunks() {
    race_with_large_block(|program| _ = program.allocate(NO_CACHE, 20 * WHOLE_UNIT));
}

#[test]
fn slab_takes_units_that_a_large_block_is_claiming() {
    race_with_large_block(|program| {
        (0..2).for_each(|_| _ = program.allocate(NO_CACHE, Class::MAX_SIZE))
    });
}

#[test]
fn cached_large_block_passes_to_another_thread() {
    explore(2, || {
        let program = Program::new(LINUX);
        let block = program.allocate(NO_CACHE, 17 * WHOLE_UNIT);
        let other = spawn(&program, |program| _ = program.allocate(NO_CACHE, 17 * WHOLE_UNIT));
        free(&program, block);
        other.join();
        finish_and_check(&program);
    });
}

#[test]
fn vacant_entry_is_claimed_by_only_one_thread() {
    explore(2, || {
        let program = Program::new(LINUX);
        let old = program.register_thread(1);
        program.unregister_thread(old);
        let other =
            spawn(&program, |program| program.register_thread(1).unwrap().thread_entry.unwrap());
        let entry = program.register_thread(1 + SAME_BUCKET_STRIDE).unwrap().thread_entry.unwrap();
        assert!(!std::ptr::eq(entry.bins(), other.join().bins()));
    });
}

/// A Fibonacci number, so adding it to a thread id keeps the id in the same registry bucket.
const SAME_BUCKET_STRIDE: usize = 832_040;
