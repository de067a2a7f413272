//! Timestamps in milliseconds. They wrap every 49 days, so only differences are meaningful.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::os::Os;

const HOUR_MS: i32 = 3_600_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time(pub u32);

impl Time {
    /// The clock is offset by one hour, so that a zeroed timestamp has expired at start-up.
    #[inline]
    pub fn now(os: impl Os) -> Self {
        Self((os.now_ms() + HOUR_MS as u64) as u32)
    }

    /// A later [`Self::now`] never overstates the time since this one.
    pub fn exact_now(os: impl Os) -> Self {
        Self((os.exact_now_ns() / 1_000_000 + HOUR_MS as u64) as u32)
    }

    /// Returns `self - earlier` in milliseconds, which is negative if another thread read the clock
    /// later. A result below minus one hour is a wraparound, and saturates to `i32::MAX`.
    pub fn since(self, earlier: Self) -> i32 {
        let difference = self.0.wrapping_sub(earlier.0) as i32;
        if difference < -HOUR_MS { i32::MAX } else { difference }
    }

    pub fn is_within(self, ms: u32, other: Self) -> bool {
        self.since(other).unsigned_abs() < ms
    }
}

/// An atomic timestamp. All accesses are Relaxed.
pub struct SharedTime(AtomicU32);

impl SharedTime {
    #[inline]
    pub fn get(&self) -> Time {
        Time(self.0.load(Relaxed))
    }

    #[inline]
    pub fn set(&self, time: Time) {
        self.0.store(time.0, Relaxed);
    }

    /// Returns the old value. It stores only a different one, to keep the cache line shared.
    pub fn replace(&self, time: Time) -> Time {
        let old = self.get();
        if old != time {
            self.set(time);
        }
        old
    }
}
