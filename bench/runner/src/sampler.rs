//! Samples a running program's memory, with each partly mapped huge page counted whole.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::Result;

const SAMPLE_PERIOD: Duration = Duration::from_millis(200);
/// A program creates this file in its home directory to request a sample, and waits for its removal.
const SAMPLE_REQUEST: &str = "sample-request";

#[derive(Default)]
pub struct MemoryUsage {
    /// The largest sample. It is 0 on macOS, which has no transparent huge pages.
    pub peak_bytes: usize,
    /// The sample that the program requested.
    pub requested_bytes: Option<usize>,
}

/// Calls `run`, which starts `command` and waits for it, and samples that process meanwhile.
pub fn sample_during<T>(
    mut command: Command,
    home: &Path,
    run: impl FnOnce(Command) -> Result<T>,
) -> Result<(T, MemoryUsage)> {
    let (mut pid_reader, mut pid_writer) = io::pipe()?;
    // SAFETY: the hook calls only `getpid` and `write`, which are async-signal-safe.
    unsafe { command.pre_exec(move || pid_writer.write_all(&process::id().to_ne_bytes())) };
    let (exit_sender, exit_receiver) = mpsc::channel::<()>();
    let request_path = home.join(SAMPLE_REQUEST);
    let sampler = thread::spawn(move || {
        let (mut pid_bytes, mut usage) = ([0; _], MemoryUsage::default());
        pid_reader.read_exact(&mut pid_bytes)?;
        while exit_receiver.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
            let is_requested = request_path.exists();
            let bytes = read_allocated_bytes(u32::from_ne_bytes(pid_bytes));
            usage.peak_bytes = usage.peak_bytes.max(bytes.unwrap_or(0));
            if is_requested {
                usage.requested_bytes = bytes;
                fs::remove_file(&request_path)?;
            }
        }
        io::Result::Ok(usage)
    });
    let result = run(command)?;
    drop(exit_sender);
    Ok((result, sampler.join().expect("the sampler does not panic")?))
}

/// Returns RSS plus the unmapped parts of huge pages, or `None` once the process has exited.
fn read_allocated_bytes(pid: u32) -> Option<usize> {
    let read_resident_bytes = || {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let kib = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
        Some(kib.parse::<usize>().ok()? << 10)
    };
    // The smaller of two readings, so that a page released or refilled meanwhile counts once.
    let (first_bytes, unmapped_bytes) = (read_resident_bytes()?, count_unmapped_bytes(pid));
    Some(first_bytes.min(read_resident_bytes()?) + unmapped_bytes.unwrap_or(0))
}

/// Returns `None` where partly mapped huge pages cannot be counted.
pub fn count_unmapped_bytes(pid: u32) -> Option<usize> {
    let _pagemap_path = format!("/proc/{pid}/pagemap");
    cfg_select! {
        target_os = "linux" => {
            tinymemmgr_workloads::os::huge_pages::count_unmapped_bytes(_pagemap_path.as_ref()).ok()
        }
        _ => None,
    }
}
