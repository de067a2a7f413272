//! System calls, clocks and thread-local storage. Both systems export the same names.

#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "darwin/mod.rs")]
mod host;
pub mod system;

pub use host::*;
