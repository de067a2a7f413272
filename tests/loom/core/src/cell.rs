//! Cells that report data races to loom.

use crate::shadows::with_cell;

#[derive(Default)]
#[repr(transparent)]
pub struct Cell<T>(core::cell::Cell<T>);

impl<T> Cell<T> {
    pub const fn new(value: T) -> Self {
        Self(core::cell::Cell::new(value))
    }

    pub fn get(&self) -> T
    where
        T: Copy,
    {
        with_cell(self.0.as_ptr().addr(), |shadow| shadow.with(|_| {}));
        self.0.get()
    }

    pub fn set(&self, value: T) {
        self.replace(value);
    }

    pub fn update(&self, update: impl FnOnce(T) -> T)
    where
        T: Copy,
    {
        self.set(update(self.get()));
    }

    pub fn take(&self) -> T
    where
        T: Default,
    {
        self.replace(T::default())
    }

    pub fn replace(&self, value: T) -> T {
        with_cell(self.0.as_ptr().addr(), |shadow| shadow.with_mut(|_| {}));
        self.0.replace(value)
    }
}

#[repr(transparent)]
pub struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    /// Counts as a write.
    pub fn get(&self) -> *mut T {
        with_cell(self.0.get().addr(), |shadow| shadow.with_mut(|_| {}));
        self.0.get()
    }
}
