//! A process's resource usage at one instant.

use std::path::PathBuf;
use std::time::Duration;

use libc::pid_t;

/// Cumulative resource usage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// User and system time.
    pub cpu: Duration,
    pub system: Duration,
    pub faults: u64,
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let (cpu, system) = (self.cpu + other.cpu, self.system + other.system);
        Self { cpu, system, faults: self.faults + other.faults }
    }
}

/// One sample of a live process.
pub struct Snapshot {
    pub name: String,
    pub executable: Option<PathBuf>,
    pub parent: pid_t,
    pub usage: Usage,
    pub bytes: u64,
    pub peak_bytes: u64,
}

/// The bytes that the system charges a process, and those of them that are of a known kind.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct RegionUsage {
    pub total: u64,
    /// The system allocator's regions. On Linux it omits blocks that have a mapping of their own.
    pub system_heap: u64,
    /// The executable, its libraries and its record file.
    pub code: u64,
    pub files: u64,
    pub graphics: u64,
    pub stacks: u64,
}
