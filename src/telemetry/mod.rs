//! What the library reports about a process: its record file, call counters and exit statistics.

pub mod counters;
pub mod exec;
#[cfg(not(test))]
mod probe;
pub mod record;
mod record_file;
pub mod stats;

/// Above the descriptors that programs and shells pick by number.
pub const MIN_SPARE_DESCRIPTOR: core::ffi::c_int = 200;
