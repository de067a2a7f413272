//! Operating-system code: binary formats, process properties and the interposed entry points.

pub mod formats;
#[cfg_attr(target_os = "linux", path = "linux/process.rs")]
#[cfg_attr(target_os = "macos", path = "darwin/process.rs")]
pub mod process;

// The entry points would replace the allocator of the unit test executable.
#[cfg(not(test))]
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "darwin/mod.rs")]
pub mod hooks;
