//! The metrics of one run of a command.

use std::process::ExitStatus;
use std::time::Duration;

use super::tree::Process;

#[derive(Clone, Debug, Default)]
pub struct Measurement {
    pub status: ExitStatus,
    /// Whether the run was terminated at its time limit, which makes `status` meaningless.
    pub reached_limit: bool,
    pub wall: Duration,
    /// User and system time of all the run's processes.
    pub cpu: Duration,
    /// The kernel's share of `cpu`.
    pub system: Duration,
    /// Page faults of all the run's processes.
    pub faults: u64,
    pub peak_bytes: u64,
    /// The last sample before the end. A run of a few milliseconds has none.
    pub final_bytes: Option<u64>,
    /// The process that used the most CPU, to which the memory values refer.
    pub busiest_process: Option<Process>,
    pub stdout: String,
    pub stderr: String,
    /// Whether the start of either stream was discarded.
    pub is_output_cut: bool,
}

impl Measurement {
    pub fn succeeded(&self) -> bool {
        self.reached_limit || self.status.success()
    }

    /// Whether `final_bytes` is from a process that was still running at the time limit.
    pub fn was_sampled_at_limit(&self) -> bool {
        self.reached_limit && self.busiest_process.as_ref().is_some_and(|it| !it.has_exited)
    }

    /// The busiest process's memory, as seconds since the start and bytes.
    pub fn memory_over_time(&self) -> Vec<(f64, u64)> {
        self.busiest_process.iter().flat_map(|process| process.memory.points()).copied().collect()
    }
}
