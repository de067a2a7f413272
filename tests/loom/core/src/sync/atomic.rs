//! While tracking is on, an atomic's memory keeps its initial value, and its shadow holds the delta
//! from that value. Otherwise it is a plain variable.

use core::cell::UnsafeCell;
pub use core::sync::atomic::{Ordering, compiler_fence};

use loom::sync::atomic::AtomicU64 as Shadow;

use crate::{shadows, suspension};

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU16 = Atomic<u16>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;
pub type AtomicPtr<T> = Atomic<*mut T>;

pub trait Word: Copy + 'static {
    fn widen(self) -> u64;
    fn narrow(word: u64) -> Self;
}

macro_rules! words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {
            fn widen(self) -> u64 {
                self as u64
            }

            fn narrow(word: u64) -> Self {
                word as Self
            }
        }
    )*};
}

words!(u8, u16, u32, u64, usize);

impl Word for bool {
    fn widen(self) -> u64 {
        self.into()
    }

    fn narrow(word: u64) -> Self {
        word != 0
    }
}

impl<T: 'static> Word for *mut T {
    fn widen(self) -> u64 {
        self.expose_provenance() as u64
    }

    fn narrow(word: u64) -> Self {
        core::ptr::with_exposed_provenance_mut(word as usize)
    }
}

#[repr(transparent)]
pub struct Atomic<T>(UnsafeCell<T>);

// SAFETY: each test has its own atomics, and runs on one OS thread.
unsafe impl<T> Sync for Atomic<T> {}

pub fn fence(order: Ordering) {
    if shadows::is_tracking() {
        loom::sync::atomic::fence(order);
    }
}

macro_rules! updates {
    ($($name:ident: $operation:expr),*) => {$(
        pub fn $name(&self, value: T, order: Ordering) -> T {
            self.modify(order, |old| Some($operation(old, value.widen()))).0
        }
    )*};
}

impl<T: Word> Atomic<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    pub fn load(&self, order: Ordering) -> T {
        let delta = self.access(order, |shadow| shadow.load(order)).unwrap_or(0);
        T::narrow(self.read_initial().wrapping_add(delta))
    }

    pub fn store(&self, value: T, order: Ordering) {
        let delta = || value.widen().wrapping_sub(self.read_initial());
        if self.access(order, |shadow| shadow.store(delta(), order)).is_none() {
            self.write(value);
        }
    }

    pub fn compare_exchange(&self, old: T, new: T, set: Ordering, _: Ordering) -> Result<T, T> {
        let (observed, is_stored) =
            self.modify(set, |observed| (observed == old.widen()).then(|| new.widen()));
        if is_stored { Ok(observed) } else { Err(observed) }
    }

    pub fn try_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        mut update: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let mut old = self.load(fetch);
        loop {
            match self.compare_exchange(old, update(old).ok_or(old)?, set, fetch) {
                Ok(old) => return Ok(old),
                Err(newer) => old = newer,
            }
        }
    }

    pub fn update(&self, set: Ordering, fetch: Ordering, mut update: impl FnMut(T) -> T) -> T {
        self.try_update(set, fetch, |old| Some(update(old))).unwrap_or_else(|old| old)
    }

    updates! {
        swap: |_, new| new,
        fetch_add: u64::wrapping_add,
        fetch_sub: u64::wrapping_sub,
        fetch_max: u64::max,
        fetch_or: core::ops::BitOr::bitor,
        fetch_and: core::ops::BitAnd::bitand
    }

    /// Returns the old value, and whether a new one was stored.
    fn modify(&self, order: Ordering, update: impl Fn(u64) -> Option<u64>) -> (T, bool) {
        let value = |delta: u64| T::narrow(self.read_initial().wrapping_add(delta));
        let get_new_delta =
            |delta| Some(update(value(delta).widen())?.wrapping_sub(self.read_initial()));
        // In loom a failed compare-exchange reads the newest value, whereas a load may be stale.
        let modify_shadow = |shadow: &Shadow| {
            let mut observed = 0;
            loop {
                let new = get_new_delta(observed);
                match shadow.compare_exchange(
                    observed,
                    new.unwrap_or(observed),
                    order,
                    Ordering::Relaxed,
                ) {
                    Ok(_) => return (value(observed), new.is_some()),
                    Err(newer) => observed = newer,
                }
            }
        };
        self.access(order, modify_shadow).unwrap_or_else(|| {
            (value(0), update(self.read_initial()).map(|new| self.write(T::narrow(new))).is_some())
        })
    }

    /// Returns `None` if tracking is off. Loom totally orders only fences, so a SeqCst operation gets
    /// one on each side.
    fn access<R>(&self, order: Ordering, operation: impl FnOnce(&Shadow) -> R) -> Option<R> {
        if !shadows::is_tracking() {
            suspension::reach_point();
            return None;
        }
        let memory = self.0.get();
        // SAFETY: write-backs run only in `stop_tracking`, which tests call before dropping the pool.
        let add_delta =
            move |delta| unsafe { *memory = T::narrow((*memory).widen().wrapping_add(delta)) };
        let fence_if_seq_cst = || (order == Ordering::SeqCst).then(|| fence(order));
        fence_if_seq_cst();
        let result = shadows::with_atomic(memory.addr(), add_delta, operation);
        fence_if_seq_cst();
        Some(result)
    }

    fn read_initial(&self) -> u64 {
        // SAFETY: only one OS thread accesses the cell.
        unsafe { self.0.get().read() }.widen()
    }

    fn write(&self, value: T) {
        // SAFETY: only one OS thread accesses the cell.
        unsafe { self.0.get().write(value) }
    }
}
