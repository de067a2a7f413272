//! Suspends a thread before each of its atomic operations in turn, while another runs for 3 simulated
//! seconds. The other's allocations must succeed in bounded memory, and nothing may leak afterwards.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use core::suspension::suspend_at;
use tinymemmgr_pool::{Block, CHUNK_SIZE, Caller, Class};

use crate::fake_os::LINUX;
use crate::program::{NO_CACHE, Program};

const SIZE: usize = 1024;
/// It always spans two chunks.
const LARGE_SIZE: usize = CHUNK_SIZE + 1;

/// The other thread uses the suspended thread's class, unless `is_handler` makes it a signal handler.
fn suspend_at_every_point(
    is_handler: bool,
    operation: impl Fn(&Program, Option<Caller>, &mut Vec<Block>),
) {
    for point in 0.. {
        let program = Program::new(LINUX);
        let (suspended, mut blocks) = (program.register_thread(1), Vec::new());
        blocks.extend((0..40).map(|_| program.allocate(suspended, SIZE)));
        blocks.drain(30..).for_each(|block| program.free(suspended, block));
        let other = RefCell::new(if is_handler { suspended } else { program.register_thread(2) });
        let callback = || {
            let caller = *other.borrow();
            for _ in 0..12 {
                let size = if is_handler { 2 * SIZE } else { SIZE };
                let frame: Vec<_> = (0..50).map(|_| program.allocate(caller, size)).collect();
                frame.into_iter().for_each(|block| program.free(caller, block));
                if !is_handler {
                    program.free(caller, program.allocate(caller, LARGE_SIZE));
                }
                program.os.advance_clock(250);
            }
            assert!(
                program.pool.usage().held_blocks <= 250,
                "unbounded held blocks at point {point}"
            );
            assert!(
                program.pool.resident_bytes() <= 3 << 20,
                "unbounded resident bytes at point {point}"
            );
        };
        let was_suspended =
            suspend_at(point, || operation(&program, suspended, &mut blocks), callback);
        blocks.into_iter().for_each(|block| program.free(NO_CACHE, block));
        // Registering id 1 inherits its entry if it still has one, so this frees it in either case.
        program.unregister_thread(program.register_thread(1));
        if !is_handler {
            program.unregister_thread(other.take());
        }
        program.check_invariants();
        if !was_suspended {
            return assert!(point > 5, "only {point} suspension points");
        }
    }
}

fn use_fast_paths(program: &Program, caller: Option<Caller>, blocks: &mut Vec<Block>) {
    program.free(caller, blocks.pop().unwrap());
    blocks.push(program.allocate(caller, SIZE));
}

#[test]
fn suspended_in_fast_path_during_collection() {
    suspend_at_every_point(false, use_fast_paths);
}

#[test]
fn fast_path_interrupted_by_handler_using_another_class() {
    suspend_at_every_point(true, |program, caller, blocks| {
        let (bins, class) =
            (caller.unwrap().thread_entry.unwrap().bins(), Class::for_size(SIZE).unwrap());
        // A real slow path would hide the bins from the handler, so the fallback uses no cache.
        let block = blocks.pop().unwrap();
        program.free_with(block, |slab_offset| {
            // SAFETY: `slab_offset` is the lookup of `block`, which is not used again.
            unsafe { bins.push(block, slab_offset) }
        });
        blocks.extend(bins.pop(class).map(|block| program.record_allocation(block)));
    });
}

#[test]
fn suspended_in_refill() {
    suspend_at_every_point(false, |program, caller, blocks| {
        blocks.extend((0..30).map(|_| program.allocate(caller, SIZE)));
    });
}

#[test]
fn suspended_in_flush() {
    suspend_at_every_point(false, |program, caller, blocks| {
        blocks.drain(..).for_each(|block| program.free(caller, block));
    });
}

#[test]
fn suspended_in_arena_growth() {
    suspend_at_every_point(false, |program, _, blocks| {
        blocks.extend((0..3).map(|_| program.allocate(NO_CACHE, Class::MAX_SIZE)));
    });
}

#[test]
fn suspended_while_claiming_and_freeing_large_blocks() {
    suspend_at_every_point(false, |program, caller, blocks| {
        program.free(caller, program.allocate(caller, LARGE_SIZE));
        blocks.push(program.allocate(caller, Class::MAX_SIZE + 1));
    });
}

#[test]
fn suspended_in_purge() {
    suspend_at_every_point(false, |program, _, blocks| {
        blocks.drain(28..).for_each(|block| program.free(NO_CACHE, block));
        program.pool.release_all();
    });
}

#[test]
fn suspended_in_collection() {
    suspend_at_every_point(false, |program, _, _| {
        program.os.advance_clock(600);
        // A thread whose heap has grown advances the scan.
        program.pool.tick(CHUNK_SIZE, Caller::default());
    });
}

#[test]
fn suspended_in_unregister() {
    suspend_at_every_point(false, |program, caller, _| program.unregister_thread(caller));
}

#[test]
fn handler_jumps_out_of_pop_on_unused_bin() {
    for point in 0..4 {
        let program = Program::new(LINUX);
        let caller = program.register_thread(1);
        // Enough calls to start the countdown.
        (0..20).for_each(|_| program.free(caller, program.allocate(caller, SIZE)));
        let pop =
            || _ = caller.unwrap().thread_entry.unwrap().bins().pop(Class::for_size(64).unwrap());
        let jump_out = || suspend_at(point, pop, || resume_unwind(Box::new(())));
        assert!(catch_unwind(AssertUnwindSafe(jump_out)).is_err());
        program.free(caller, program.allocate(caller, 64));
        program.unregister_thread(caller);
        program.check_invariants();
    }
}
