//! Suspends the running code before one of its atomic operations, and runs a callback. This simulates
//! preemption or a signal handler at that point.

use std::cell::Cell;

type Callback = *mut dyn FnMut();

thread_local! {
    /// The number of points left to skip, and the callback to run at the next one.
    static SUSPENSION: Cell<Option<(usize, Callback)>> = const { Cell::new(None) };
}

/// Runs `operation`, and calls `callback` before its `point`th atomic operation. Returns whether it
/// reached that point.
pub fn suspend_at(point: usize, operation: impl FnOnce(), mut callback: impl FnMut()) -> bool {
    // SAFETY: the pointer is removed from `SUSPENSION` before `callback` is dropped.
    let callback = unsafe { std::mem::transmute::<&mut dyn FnMut(), Callback>(&mut callback) };
    SUSPENSION.set(Some((point, callback)));
    operation();
    SUSPENSION.take().is_none()
}

pub(crate) fn reach_point() {
    match SUSPENSION.take() {
        // SAFETY: `suspend_at` is still running, and nothing else calls its closure.
        Some((0, callback)) => unsafe { (*callback)() },
        Some((points, callback)) => SUSPENSION.set(Some((points - 1, callback))),
        None => {}
    }
}
