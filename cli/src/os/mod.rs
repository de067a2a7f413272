//! The operating system's interfaces for processes, signals and the system allocator.

pub mod arch;
pub mod host;
mod signal_monitor;
pub mod signals;
pub mod snapshot;

#[cfg_attr(target_os = "macos", path = "darwin/mod.rs")]
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
pub mod system;

#[cfg_attr(target_os = "macos", path = "darwin/regions.rs")]
#[cfg_attr(target_os = "linux", path = "linux/regions.rs")]
pub mod regions;

/// Calls `access(2)`, which also accounts for `noexec` mounts.
pub fn is_executable(path: &std::path::Path) -> bool {
    rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
}
