//! The parts of a file that a loader maps.

use anyhow::{Result, ensure};

/// Fails unless a file of `length` bytes holds each offset and size.
pub fn check(segments: impl Iterator<Item = (u64, u64)>, length: usize) -> Result<()> {
    for (offset, size) in segments {
        let end = offset.saturating_add(size);
        ensure!(size == 0 || end <= length as u64, "it has {length} bytes, and needs {end}");
    }
    Ok(())
}
