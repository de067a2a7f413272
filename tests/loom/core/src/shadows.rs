//! Maps the address of each atomic or cell to its loom shadow object.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;

const MAX_ATOMICS: usize = 512;
const MAX_CELLS: usize = 64;

/// Preallocated before any thread starts, because loom treats creation as a write.
struct ShadowTable<T> {
    objects: Rc<[T]>,
    by_address: HashMap<usize, usize>,
}

impl<T> Default for ShadowTable<T> {
    fn default() -> Self {
        Self { objects: Rc::new([]), by_address: HashMap::new() }
    }
}

impl<T> ShadowTable<T> {
    fn reset(&mut self, count: usize, new: impl Fn() -> T) {
        self.objects = (0..count).map(|_| new()).collect();
        self.by_address.clear();
    }

    fn get_or_assign(&mut self, address: usize) -> (Rc<[T]>, usize) {
        let next_index = self.by_address.len();
        let index = *self.by_address.entry(address).or_insert(next_index);
        assert!(index < self.objects.len(), "out of shadows, or no `start_execution`");
        (self.objects.clone(), index)
    }
}

// Loom runs all its threads on one OS thread.
thread_local! {
    static ATOMICS: RefCell<ShadowTable<AtomicU64>> = RefCell::default();
    static CELLS: RefCell<ShadowTable<UnsafeCell<()>>> = RefCell::default();
    static WRITE_BACKS: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default();
    static IS_TRACKING: Cell<bool> = const { Cell::new(false) };
}

pub fn is_tracking() -> bool {
    IS_TRACKING.get()
}

/// Must be the first call in a loom model.
pub fn start_execution() {
    WRITE_BACKS.take();
    IS_TRACKING.set(false);
    ATOMICS.with_borrow_mut(|shadows| shadows.reset(MAX_ATOMICS, || AtomicU64::new(0)));
    CELLS.with_borrow_mut(|shadows| shadows.reset(MAX_CELLS, || UnsafeCell::new(())));
}

/// Routes atomics and cells through loom. Until then they are plain variables, for a faster setup.
pub fn start_tracking() {
    IS_TRACKING.set(true);
}

/// Writes back the final values, and makes atomics and cells plain variables again.
pub fn stop_tracking() {
    IS_TRACKING.set(false);
    WRITE_BACKS.take().into_iter().for_each(|write_back| write_back());
}

/// Runs `operation` on the shadow of `address`. `add_delta` writes back to the atomic's memory.
pub fn with_atomic<R>(
    address: usize,
    add_delta: impl FnOnce(u64) + 'static,
    operation: impl FnOnce(&AtomicU64) -> R,
) -> R {
    let is_new = ATOMICS.with_borrow(|shadows| !shadows.by_address.contains_key(&address));
    let (objects, index) = ATOMICS.with_borrow_mut(|shadows| shadows.get_or_assign(address));
    if is_new {
        let objects = objects.clone();
        // SAFETY: loom checks that no other thread accesses the shadow concurrently.
        let write_back = move || add_delta(unsafe { objects[index].unsync_load() });
        WRITE_BACKS.with_borrow_mut(|write_backs| write_backs.push(Box::new(write_back)));
    }
    operation(&objects[index])
}

pub fn with_cell(address: usize, access: impl FnOnce(&UnsafeCell<()>)) {
    if is_tracking() {
        let (objects, index) = CELLS.with_borrow_mut(|shadows| shadows.get_or_assign(address));
        access(&objects[index]);
    }
}
