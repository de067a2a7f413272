//! A fiber that boxes values while two threads take turns to run it, as in a job system.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::sync::Barrier;

use tinymemmgr_alloc::{TinyMemMgr, owns};

#[global_allocator]
static ALLOCATOR: TinyMemMgr = TinyMemMgr;

type Value = [u64; 25];

static mut FIBER: MaybeUninit<libc::ucontext_t> = MaybeUninit::uninit();
static mut HOST: MaybeUninit<libc::ucontext_t> = MaybeUninit::uninit();
static mut STACK: [u128; 1 << 14] = [0; 1 << 14];
static mut BOXED_BY_FIBER: *const Value = std::ptr::null();

#[inline(always)]
fn box_and_drop() -> *const Value {
    &raw const *black_box(Box::new([0; 25]))
}

extern "C" fn run_fiber() {
    loop {
        // SAFETY: one thread at a time runs the fiber, and has saved its own context.
        unsafe {
            BOXED_BY_FIBER = box_and_drop();
            libc::swapcontext((&raw mut FIBER).cast(), (&raw const HOST).cast());
        }
    }
}

/// The block that a thread has just freed is the next that its cache serves.
fn resume_on_alternate_turns(parity: usize, turn_barrier: &Barrier) {
    // A thread's first calls use no cache.
    (0..100).for_each(|_| _ = box_and_drop());
    for turn in 0..100 {
        if turn % 2 == parity {
            let newest = box_and_drop();
            // SAFETY: the other thread is waiting at the barrier.
            let boxed = unsafe {
                libc::swapcontext((&raw mut HOST).cast(), (&raw const FIBER).cast());
                BOXED_BY_FIBER
            };
            assert!(owns(boxed) && boxed == newest, "the fiber used another thread's cache");
        }
        turn_barrier.wait();
    }
}

fn main() {
    let fiber = (&raw mut FIBER).cast::<libc::ucontext_t>();
    // SAFETY: no other thread exists yet, and the stack is the fiber's alone.
    unsafe {
        libc::getcontext(fiber);
        (*fiber).uc_stack.ss_sp = (&raw mut STACK).cast();
        (*fiber).uc_stack.ss_size = 16 << 14;
        libc::makecontext(fiber, run_fiber, 0);
    }
    let turn_barrier = Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| resume_on_alternate_turns(1, &turn_barrier));
        resume_on_alternate_turns(0, &turn_barrier);
    });
}
