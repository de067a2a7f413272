//! Runs a command and measures its time and memory, whichever process does the work.
//!
//! Memory is the resident size on Linux and the physical footprint on macOS.
//!
//! A module uses only those in the groups before it.

mod timeline;

mod tree;

mod measurement;

mod watch;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;

use crate::os::system;
pub use measurement::Measurement;
pub use timeline::Timeline;
pub use tree::{Process, ProcessTree};
pub use watch::{GroupMode, run_unsampled_in_foreground, watch};

/// Only this much of the end of each output stream is kept.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;

/// Returns this process's memory.
pub fn get_own_bytes() -> Option<u64> {
    Some(system::take_snapshot(std::process::id() as libc::pid_t)?.bytes)
}

/// Runs `command` with no input, captures its output, and terminates it after `limit`. Calls
/// `observe` after each sample. A failing command is not an error: see [`Measurement::succeeded`].
pub fn measure(
    command: Command,
    limit: Option<Duration>,
    observe: impl FnMut(&mut ProcessTree),
) -> Result<Measurement> {
    capture_output(command, |command| watch(command, GroupMode::OwnGroup { limit }, observe))
}

/// Like [`measure`], but uses only `wait4`. It takes no CPU from the command and is thread-safe,
/// but it misses unreaped processes, and its peak is the resident size on macOS too.
pub fn measure_unsampled(command: Command) -> Result<Measurement> {
    capture_output(command, watch::run_until_exit)
}

fn capture_output(
    mut command: Command,
    run: impl FnOnce(Command) -> Result<Measurement>,
) -> Result<Measurement> {
    // Files, unlike pipes, never block the program.
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let run = run(command)?;
    let is_output_cut = stdout.metadata()?.len().max(stderr.metadata()?.len()) > MAX_OUTPUT_BYTES;
    Ok(Measurement { stdout: read_tail(stdout)?, stderr: read_tail(stderr)?, is_output_cut, ..run })
}

fn read_tail(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_OUTPUT_BYTES)))?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
