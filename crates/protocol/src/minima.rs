//! The minima of a byte count over time, in constant space.
//!
//! There are four windows for each doubling of the run's length. The latest sixteen are kept, which
//! cover all but the first sixteenth of a run of any length.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

const WINDOW_COUNT: u64 = 16;
const MIN_WINDOW_MS: u64 = 64;
const ERROR_BITS: u32 = 20;
const OFFSET_BITS: u32 = 12;

/// The minimum of one window. Of equal values, it is the earliest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minimum {
    pub ms: u64,
    pub bytes: u64,
    /// The standard error of `bytes`.
    pub error: u64,
}

/// All zeros is a count that has always been zero.
#[repr(C)]
pub struct WindowMinima {
    /// The variance of the current value, in KiB squared.
    variance: AtomicU64,
    /// The window of the latest update.
    window: AtomicU64,
    /// From the high bits down: the KiB, the time offset in the window, and the error in KiB.
    slots: [AtomicU64; WINDOW_COUNT as usize],
}

impl WindowMinima {
    /// Records a change from `old` to `new` bytes, which adds `variance` to the value's variance.
    pub(crate) fn update(&self, [old, new]: [u64; 2], variance: u64, now_ms: u64) {
        let (window, old_variance) =
            (get_window(now_ms), self.variance.fetch_add(variance, Relaxed));
        let first_new = self.window.fetch_max(window, Relaxed) + 1;
        for window in first_new.max((window + 1).saturating_sub(WINDOW_COUNT))..=window {
            self.get_slot(window).store(pack(old, 0, old_variance), Relaxed);
        }
        let time_offset =
            ((now_ms - get_window_start(window)) << OFFSET_BITS) / get_window_length(window);
        self.get_slot(window)
            .fetch_min(pack(new, time_offset, old_variance.wrapping_add(variance)), Relaxed);
    }

    pub(crate) fn add_variance(&self, variance: u64) {
        self.variance.fetch_add(variance, Relaxed);
    }

    /// `current_bytes` is the value since the latest update.
    pub(crate) fn iter(&self, current_bytes: u64, end_ms: u64) -> impl Iterator<Item = Minimum> {
        let (latest_window, last) = (self.window.load(Relaxed), get_window(end_ms));
        let unchanged = pack(current_bytes, 0, self.variance.load(Relaxed));
        (last.max(latest_window).saturating_sub(WINDOW_COUNT - 1)..=last).map(move |window| {
            let minimum = if window <= latest_window {
                self.get_slot(window).load(Relaxed)
            } else {
                unchanged
            };
            let time_offset = (minimum >> ERROR_BITS) % (1 << OFFSET_BITS);
            Minimum {
                ms: get_window_start(window)
                    + ((time_offset * get_window_length(window)) >> OFFSET_BITS),
                bytes: minimum >> (ERROR_BITS + OFFSET_BITS) << 10,
                error: (minimum % (1 << ERROR_BITS)) << 10,
            }
        })
    }

    fn get_slot(&self, window: u64) -> &AtomicU64 {
        &self.slots[(window % WINDOW_COUNT) as usize]
    }
}

fn pack(bytes: u64, time_offset: u64, variance: u64) -> u64 {
    let (kib, error) = ((bytes >> 10).min(u32::MAX.into()), variance.isqrt());
    (kib << OFFSET_BITS | time_offset) << ERROR_BITS | error.min((1 << ERROR_BITS) - 1)
}

fn get_window(ms: u64) -> u64 {
    let steps = ms / MIN_WINDOW_MS + 4;
    let doublings = steps.ilog2() - 2;
    4 * u64::from(doublings) + (steps >> doublings) - 4
}

fn get_window_start(window: u64) -> u64 {
    (4 + window % 4) * get_window_length(window) - 4 * MIN_WINDOW_MS
}

fn get_window_length(window: u64) -> u64 {
    MIN_WINDOW_MS << (window / 4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_time_lies_in_its_window() {
        for ms in (0..100_000).chain([86_400_000, 1 << 40]) {
            let window = get_window(ms);
            assert!(
                (get_window_start(window)..get_window_start(window) + get_window_length(window))
                    .contains(&ms)
            );
            assert_eq!(
                get_window_start(window + 1),
                get_window_start(window) + get_window_length(window)
            );
        }
    }

    #[test]
    fn a_dip_and_the_constant_value_after_it_are_both_kept() {
        // SAFETY: all zeros is valid.
        let minima: WindowMinima = unsafe { core::mem::zeroed() };
        for (change, ms) in
            [([0, 9 << 10], 10), ([9 << 10, 2 << 10], 50_000), ([2 << 10, 7 << 10], 50_001)]
        {
            minima.update(change, 0, ms);
        }
        for minimum in minima.iter(7 << 10, 200_000) {
            let is_dip = minimum.ms.abs_diff(50_000) < 10;
            let kib = if is_dip {
                2
            } else if minimum.ms < 50_000 {
                9
            } else {
                7
            };
            assert_eq!(minimum.bytes >> 10, kib, "{minimum:?}");
        }
        assert!(minima.iter(7 << 10, 200_000).any(|minimum| minimum.bytes == 2 << 10));
    }
}
