//! Samples the workload's own memory usage.

use crate::os;
use crate::report::{MemorySample, to_mib};
use std::time::Instant;

/// Measures the growth of resident memory, without calling the allocator under test.
/// Start it after the workload's metadata is allocated.
pub struct MemoryGauge {
    start: Instant,
    baseline_bytes: usize,
    pub timeline: Vec<MemorySample>,
}

impl MemoryGauge {
    pub fn start() -> Self {
        let timeline = Vec::with_capacity(1024);
        Self { start: Instant::now(), baseline_bytes: os::get_resident_bytes(), timeline }
    }

    pub fn get_resident_mib(&self) -> f64 {
        to_mib(os::get_resident_bytes()) - to_mib(self.baseline_bytes)
    }

    pub fn record_sample(&mut self, live_bytes: usize) {
        let seconds = self.start.elapsed().as_secs_f64();
        let (resident_mib, live_mib) = (self.get_resident_mib(), to_mib(live_bytes));
        self.timeline.push(MemorySample { seconds, resident_mib, live_mib });
    }

    /// Returns the largest recorded sample.
    pub fn get_peak_mib(&self) -> f64 {
        self.timeline.iter().map(|sample| sample.resident_mib).fold(0.0, f64::max)
    }
}
