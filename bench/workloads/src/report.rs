//! The JSON report that a workload prints.

use crate::os;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub const MIB: usize = 1 << 20;

pub fn to_mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}

pub fn to_ms(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// Each name ends in its unit, or in what it counts. Lower is better.
    #[serde(rename = "figures")]
    pub metrics: BTreeMap<String, f64>,
    /// The sum of what was read from the blocks. It is the same under every correct allocator.
    pub checksum: usize,
    /// The library whose `malloc` served the run.
    pub served_by: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<MemorySample>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct MemorySample {
    pub seconds: f64,
    pub resident_mib: f64,
    pub live_mib: f64,
}

impl Report {
    pub fn new(checksum: usize, metrics: &[(&str, f64)]) -> Self {
        let metrics = metrics.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        Self { metrics, checksum, ..Self::default() }
    }

    /// Times `work`, which performs `operation_count` operations and returns a checksum. The
    /// metrics are the wall-clock and CPU time per operation.
    pub fn time(operation_count: usize, work: impl FnOnce() -> usize) -> Self {
        let (cpu_start, start) = (os::get_process_cpu_time(), Instant::now());
        let checksum = work();
        let elapsed = [start.elapsed(), os::get_process_cpu_time() - cpu_start];
        let [wall, cpu] = elapsed.map(|time| time.as_nanos() as f64 / operation_count as f64);
        Self::new(checksum, &[("ns", wall), ("cpu_ns", cpu)])
    }

    /// Warms up with a tenth of `rounds`, then times `work(rounds)`.
    pub fn time_after_warmup(
        rounds: usize,
        operations_per_round: usize,
        mut work: impl FnMut(usize) -> usize,
    ) -> Self {
        work(rounds.div_ceil(10));
        Self::time(rounds * operations_per_round, || work(rounds))
    }
}
