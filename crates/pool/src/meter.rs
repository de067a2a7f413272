//! One thread's accounts, from which maintenance decides how much background work it may do.

use core::cell::Cell;

use crate::time::Time;

/// Only its thread accesses it. All zeros is a new thread's.
#[derive(Default)]
pub struct Meter {
    /// Bytes freed to the slabs and the page heap, less those allocated from them.
    pub net_freed_bytes: Cell<isize>,
    /// Bytes freed, plus the bytes of the bitmap words that became wholly free. It estimates how many
    /// pages have become idle, even if blocks are freed in random order.
    pub vacated_bytes: Cell<usize>,
    /// Bytes allocated from pages that were not dirty, or from another allocator.
    pub grown_bytes: Cell<usize>,
    /// Whether the thread has freed memory that may not have been released yet, and when it last did.
    pub is_unloading: Cell<bool>,
    pub unload_time: Cell<Time>,
    /// The start time of the last complete scan that the thread has seen.
    pub seen_scan_time: Cell<Time>,
    /// A leaky bucket: the cost of recent scan work, and when it was last updated.
    pub scan_cost: Cell<(usize, Time)>,
    /// The countdown's last initial value, and when it was set.
    pub last_tick: Cell<(i32, Time)>,
    pub is_main_thread: Cell<bool>,
    remaining_ns: Cell<isize>,
}

impl Meter {
    #[inline(always)]
    pub fn record_allocation(&self, bytes: usize) {
        self.net_freed_bytes.update(|net| net.wrapping_sub_unsigned(bytes));
    }

    #[inline(always)]
    pub fn record_growth(&self, bytes: usize) {
        self.grown_bytes.update(|grown| grown.saturating_add(bytes));
    }

    #[inline(always)]
    pub fn record_free(&self, bytes: usize) {
        self.record_cached_free(bytes);
        self.record_vacated(bytes);
    }

    #[inline(always)]
    pub fn record_cached_free(&self, bytes: usize) {
        self.net_freed_bytes.update(|net| net.wrapping_add_unsigned(bytes));
    }

    #[inline(always)]
    pub fn record_vacated(&self, bytes: usize) {
        self.vacated_bytes.update(|vacated| vacated.wrapping_add(bytes));
    }

    /// Runs `work`, which stops once [`Self::is_exhausted`], and returns the cost that it charged.
    pub fn run_limited(&self, limit_ns: usize, work: impl FnOnce()) -> usize {
        self.remaining_ns.set(limit_ns as isize);
        work();
        (limit_ns as isize).abs_diff(self.remaining_ns.get())
    }

    /// Costs are estimates from counts of pages, blocks and system calls.
    pub fn charge(&self, cost_ns: usize) {
        self.remaining_ns.update(|remaining| remaining.saturating_sub_unsigned(cost_ns));
    }

    pub fn is_exhausted(&self) -> bool {
        self.remaining_ns.get() <= 0
    }
}
