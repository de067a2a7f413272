//! Runs a test under every interleaving.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::thread::{Builder, JoinHandle};

const STACK_WORDS: usize = 32 << 10;
/// Loom's default is too low for a loop over every class.
const MAX_BRANCHES: usize = 20_000;

/// Explores every interleaving with at most `preemptions` preemptions, or `LOOM_MAX_PREEMPTIONS`.
pub fn explore(preemptions: usize, test: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = MAX_BRANCHES;
    let executions = Arc::new(AtomicUsize::new(0));
    let counter = executions.clone();
    model.check(move || {
        counter.fetch_add(1, Relaxed);
        core::start_execution();
        start(test).join();
    });
    println!("{} executions", executions.load(Relaxed));
    assert!(executions.load(Relaxed) > 1, "only one interleaving was explored");
}

/// Runs `operation` on a new loom thread, with a reference to `shared`.
pub fn spawn<T: 'static, R: 'static>(
    shared: &Rc<T>,
    operation: impl FnOnce(&T) -> R + 'static,
) -> Thread<R> {
    core::start_tracking();
    let shared = shared.clone();
    start(move || operation(&shared))
}

fn start<R: 'static>(operation: impl FnOnce() -> R + 'static) -> Thread<R> {
    let operation = AssertSend(operation);
    Thread(
        Builder::new()
            .stack_size(STACK_WORDS)
            .spawn(|| AssertSend(operation.into_inner()()))
            .unwrap(),
    )
}

pub struct Thread<R>(JoinHandle<AssertSend<R>>);

impl<R> Thread<R> {
    pub fn join(self) -> R {
        self.0.join().unwrap().into_inner()
    }
}

struct AssertSend<T>(T);

// SAFETY: loom runs all its threads on one OS thread.
unsafe impl<T> Send for AssertSend<T> {}

impl<T> AssertSend<T> {
    fn into_inner(self) -> T {
        self.0
    }
}
