//! The subset of `spin` that the pool uses, on loom-tracked atomics and cells. It has no blocking
//! `lock`, so the pool fails to compile here if it ever waits.

#![no_std]

pub mod mutex {
    use core::cell::UnsafeCell;
    use core::ops::{Deref, DerefMut};
    use core::sync::atomic::AtomicBool;
    use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

    pub struct SpinMutex<T> {
        is_locked: AtomicBool,
        value: UnsafeCell<T>,
    }

    pub struct SpinMutexGuard<'a, T>(&'a SpinMutex<T>);

    impl<T> SpinMutex<T> {
        pub const fn new(value: T) -> Self {
            Self { is_locked: AtomicBool::new(false), value: UnsafeCell::new(value) }
        }

        pub fn try_lock(&self) -> Option<SpinMutexGuard<'_, T>> {
            self.is_locked.compare_exchange(false, true, Acquire, Relaxed).ok()?;
            Some(SpinMutexGuard(self))
        }

        pub fn is_locked(&self) -> bool {
            self.is_locked.load(Relaxed)
        }

        /// # Safety
        /// The lock's holder never resumes.
        pub unsafe fn force_unlock(&self) {
            self.is_locked.store(false, Release);
        }
    }

    impl<T> Deref for SpinMutexGuard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            // SAFETY: the guard holds the lock.
            unsafe { &*self.0.value.get() }
        }
    }

    impl<T> DerefMut for SpinMutexGuard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            // SAFETY: the guard holds the lock.
            unsafe { &mut *self.0.value.get() }
        }
    }

    impl<T> Drop for SpinMutexGuard<'_, T> {
        fn drop(&mut self) {
            // In loom a failed compare-exchange writes, and a plain store could be ordered before it.
            self.0.is_locked.swap(false, Release);
        }
    }
}
