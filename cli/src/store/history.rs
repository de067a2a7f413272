//! The launch history, which exists because Steam hides stderr.
//!
//! Each entry is a directory named `MICROSECONDS-PID`, which holds a note and the records.
//! Arguments are not stored, since they may contain passwords.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::Result;
use libc::pid_t;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tinymemmgr_protocol::record::FILTERS;

use crate::os::signals;
use crate::store::directories;
use crate::store::records::{ProcessRecord, RecordDirectory};

/// The number of launches kept, excluding older ones that are still running.
const MAX_ENTRIES: usize = 20;
const MAX_FOREGROUND_DELETIONS: usize = 16;
const HISTORY_DIRECTORY: &str = "launches";
const NOTE_FILE: &str = "note.json";
const RECORDS_DIRECTORY: &str = "records";
/// A symlink to a temporary directory that is deleted with the entry.
const TEMP_LINK: &str = "scratch";

pub struct Entry {
    directory: PathBuf,
    pub started_at: SystemTime,
    pub pid: pid_t,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Note {
    pub program: String,
    /// The warning or error that the launch printed.
    pub problem: Option<String>,
    /// The first process's raw wait status, if the launch waited for it.
    pub wait_status: Option<i32>,
}

impl Entry {
    /// Adds an entry for this process's launch, and removes the oldest ones.
    pub fn create() -> Result<Self> {
        let all = directories::get_writable_directory()?.join(HISTORY_DIRECTORY);
        for old in
            list_entries_in([&all]).iter().skip(MAX_ENTRIES - 1).filter(|old| !old.is_running())
        {
            // A concurrent launch may be removing it too.
            let _ = old.remove();
        }
        let (started_at, pid) = (SystemTime::now(), std::process::id() as pid_t);
        let micros = started_at.duration_since(SystemTime::UNIX_EPOCH)?.as_micros();
        let directory = all.join(format!("{micros}-{pid}"));
        directories::create_private(&directory)?;
        Ok(Self { directory, started_at, pid })
    }

    /// Returns the entry's record directory, which [`Self::link`] may make a symlink.
    pub fn get_record_path(&self) -> PathBuf {
        self.directory.join(RECORDS_DIRECTORY)
    }

    /// Links `records` to this launch. A temporary directory then lives as long as the entry.
    pub fn link(&self, records: &mut RecordDirectory) -> io::Result<()> {
        if records.path() == self.get_record_path() {
            return self.save_seccomp_status();
        }
        symlink(records.path(), self.get_record_path())?;
        if records.keep() {
            symlink(records.path(), self.directory.join(TEMP_LINK))?;
        }
        Ok(())
    }

    /// Saves this process's seccomp status in the record directory. A process with additional
    /// filters then creates no record, since a filter may kill it for creating a file.
    fn save_seccomp_status(&self) -> io::Result<()> {
        let status = fs::read("/proc/self/status")?;
        let lines = status.split_inclusive(|&byte| byte == b'\n');
        let filters: Vec<_> = lines.filter(|line| line.starts_with(b"Seccomp")).collect();
        fs::write(self.get_record_path().join(FILTERS), filters.concat())
    }

    /// Deletes a large entry in the background, since 1,000 records take about 100 ms.
    fn remove(&self) -> io::Result<()> {
        let temp_directory = fs::read_link(self.directory.join(TEMP_LINK));
        let paths = || temp_directory.iter().chain([&self.directory]);
        let mut records = fs::read_dir(self.get_record_path()).into_iter().flatten();
        if records.nth(MAX_FOREGROUND_DELETIONS).is_none() {
            return paths().map(fs::remove_dir_all).fold(Ok(()), Result::and);
        }
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"rm -rf -- "$@" &"#, "sh"]).args(paths());
        shell.env_clear().env("PATH", "/usr/bin:/bin");
        shell.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().map(drop)
    }

    pub fn is_running(&self) -> bool {
        // After a reboot, the PID may belong to another process.
        let is_since_boot = self.started_at.elapsed().unwrap_or_default() <= get_uptime();
        is_since_boot && signals::send(self.pid, 0)
    }

    pub fn get_records(&self) -> RecordDirectory {
        let own = self.get_record_path();
        RecordDirectory::new(fs::read_link(&own).unwrap_or(own), self.started_at)
    }

    /// Reads the entry's records, and those of launches nested in it.
    pub fn read_nested_records(&self, all: &[Self]) -> Vec<ProcessRecord> {
        let (records, mut recorded) = (self.get_records(), self.get_records().read_all());
        for later in all.iter().rev().filter(|it| it.started_at > self.started_at) {
            let is_launcher = |it: &ProcessRecord| {
                it.pid == later.pid && it.record.successor.pid.load(Relaxed) != 0
            };
            if recorded.iter().any(is_launcher) && later.get_records().path() != records.path() {
                recorded.extend(later.get_records().read_all());
            }
        }
        recorded
    }

    pub fn read_note(&self) -> Option<Note> {
        serde_json::from_slice(&fs::read(self.directory.join(NOTE_FILE)).ok()?).ok()
    }

    pub fn write_note(&self, note: &Note) -> Result<()> {
        Ok(fs::write(self.directory.join(NOTE_FILE), serde_json::to_vec(note)?)?)
    }
}

/// Lists the entries, newest first, including those in a data directory that is now read-only.
pub fn list_entries() -> Result<Vec<Entry>> {
    let roots: BTreeSet<_> = directories::get_data_directory()
        .into_iter()
        .chain([directories::get_writable_directory()?])
        .collect();
    Ok(list_entries_in(roots.iter().map(|root| root.join(HISTORY_DIRECTORY))))
}

/// Whether `directory` holds a history entry's records, and so was not chosen by the user.
pub fn is_record_directory(directory: &Path) -> bool {
    directory.ancestors().nth(2).is_some_and(|all| all.ends_with(HISTORY_DIRECTORY))
        && directory.ends_with(RECORDS_DIRECTORY)
}

fn list_entries_in(paths: impl IntoIterator<Item: AsRef<Path>>) -> Vec<Entry> {
    let parse = |item: fs::DirEntry| {
        let name = item.file_name();
        let (micros, pid) = name.to_str()?.split_once('-')?;
        let started_at = SystemTime::UNIX_EPOCH + Duration::from_micros(micros.parse().ok()?);
        Some(Entry { directory: item.path(), started_at, pid: pid.parse().ok()? })
    };
    let item = paths.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let mut entries: Vec<Entry> = item.filter_map(parse).collect();
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.started_at));
    entries
}

/// Returns the time since boot, including suspend, rounded up to a second.
fn get_uptime() -> Duration {
    let clock = cfg_select! { target_os = "linux" => ClockId::Boottime, _ => ClockId::Monotonic };
    Duration::from_secs(clock_gettime(clock).tv_sec as u64 + 1)
}
