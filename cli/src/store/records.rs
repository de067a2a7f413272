//! The directory in which a run's processes write their records, and the reader of those records.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use libc::pid_t;
use memmap2::Mmap;
use tempfile::TempDir;
use tinymemmgr_protocol::profile::Profile;
use tinymemmgr_protocol::record::{EXTENSION, MAGIC_V1, Record, State, file_numbers};

use crate::os::signals;
use crate::store::directories;

/// Above this many profiles in a run, those of small processes that have exited are discarded.
const MAX_IDLE_PROFILES: usize = 16;

/// The records of one run.
#[derive(Clone)]
pub struct RecordDirectory {
    path: PathBuf,
    /// Older records are ignored, since a user's directory may hold earlier runs.
    since: SystemTime,
    /// Each file's modification time when it was last read. Another process may reuse its name.
    modification_times: HashMap<PathBuf, Option<SystemTime>>,
    /// Deletes the directory when the last clone is dropped.
    temp_directory: Option<Arc<TempDir>>,
}

/// The record of one program that loaded the library.
pub struct ProcessRecord {
    pub pid: pid_t,
    pub started_at: SystemTime,
    pub program: PathBuf,
    pub record: Box<Record>,
    /// The whole file, if a profile follows the record.
    mapping: Option<Mmap>,
}

impl RecordDirectory {
    pub fn new(path: PathBuf, since: SystemTime) -> Self {
        Self { path, since, modification_times: HashMap::new(), temp_directory: None }
    }

    /// Prepares `directory`, or a temporary directory if it is `None`, for a new run.
    pub fn create(path: Option<PathBuf>) -> Result<Self> {
        let Some(path) = path else {
            let temp_directory = directories::create_temp_directory().with_context(|| {
                let data_directory = directories::get_data_directory().unwrap_or_default();
                format!(
                    "cannot create a record directory in {} or /tmp; pass --record DIR",
                    data_directory.display()
                )
            })?;
            let records = Self::new(temp_directory.path().to_owned(), SystemTime::now());
            return Ok(Self { temp_directory: Some(Arc::new(temp_directory)), ..records });
        };
        directories::create_private(&path)?;
        Ok(Self::new(std::path::absolute(path)?, SystemTime::now()))
    }

    /// Disables the deletion of a temporary directory. Returns whether the directory was temporary.
    pub fn keep(&mut self) -> bool {
        self.temp_directory.take().and_then(Arc::into_inner).map(TempDir::keep).is_some()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads all records, oldest first.
    pub fn read_all(&self) -> Vec<ProcessRecord> {
        let mut all: Vec<_> =
            self.list_files().filter_map(|file| ProcessRecord::read(&file)).collect();
        all.retain(|found| found.started_at >= self.since);
        all.sort_by_key(|found| found.started_at);
        all
    }

    /// Returns the live processes whose records have appeared or changed since the last call.
    pub fn poll_new_pids(&mut self) -> Vec<pid_t> {
        let mut new_pids = Vec::new();
        for file in self.list_files() {
            let changed_at = fs::symlink_metadata(&file).and_then(|it| it.modified()).ok();
            if self.modification_times.get(&file) != Some(&changed_at)
                && let Some(found) = ProcessRecord::read(&file)
            {
                self.modification_times.insert(file, changed_at);
                let is_new = found.started_at >= self.since && found.is_alive();
                new_pids.extend(is_new.then_some(found.pid));
            }
        }
        new_pids
    }

    /// Reads the current record of `pid`, unless the process has since called `exec` and has none.
    pub fn read_by_pid(&self, pid: pid_t) -> Option<ProcessRecord> {
        let get_path = |index| self.path.join(format!("{index}.{EXTENSION}"));
        let found =
            file_numbers(pid as u64).filter_map(|index| ProcessRecord::read(&get_path(index)));
        let own = found.filter(|found| found.pid == pid && found.started_at >= self.since);
        own.max_by_key(|it| it.started_at).filter(|it| it.record.successor.pid.load(Relaxed) == 0)
    }

    /// Strips the profiles, several MiB each, from the records of small processes that have exited.
    /// Each file is replaced by rename, so existing mappings stay valid.
    pub fn drop_idle_profiles(&self) {
        let has_profile = |file: &PathBuf| {
            fs::metadata(file).is_ok_and(|it| it.len() > size_of::<Profile>() as u64)
        };
        let files: Vec<_> = self.list_files().filter(has_profile).collect();
        for file in files.iter().filter(|_| files.len() > MAX_IDLE_PROFILES) {
            let is_idle = |it: &ProcessRecord| {
                it.started_at >= self.since && !it.record.is_large() && !it.is_alive()
            };
            if let Some(mapping) =
                ProcessRecord::read(file).filter(is_idle).and_then(|it| it.mapping)
            {
                let temp_path = file.with_extension("new");
                let _ = fs::write(&temp_path, &mapping[..size_of::<Record>()])
                    .and_then(|()| fs::rename(&temp_path, file));
            }
        }
    }

    fn list_files(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries
            .map(|entry| entry.path())
            .filter(|file| file.extension() == Some(EXTENSION.as_ref()))
    }
}

impl ProcessRecord {
    fn read(file: &Path) -> Option<Self> {
        // Another user may have created the file, so symlinks and FIFOs are skipped.
        fs::symlink_metadata(file).ok().filter(|it| it.is_file())?;
        let (file, mut bytes) = (File::open(file).ok()?, Vec::new());
        (&file).take(size_of::<Record>() as u64 + 1).read_to_end(&mut bytes).ok()?;
        let (record, rest) = Record::from_bytes(&bytes)?;
        // SAFETY: the mapping is read only through atomics, and no process truncates a record file.
        let mapping = (!rest.is_empty()).then(|| unsafe { Mmap::map(&file) }.ok()).flatten();
        Some(Self {
            pid: record.pid.load(Relaxed) as pid_t,
            started_at: load_time(&record.started_at),
            program: OsString::from_vec(record.program().collect()).into(),
            record: Box::new(record),
            mapping,
        })
    }

    pub fn get_profile(&self) -> Option<&Profile> {
        Profile::from_bytes(self.mapping.as_ref()?.get(size_of::<Record>()..)?)
    }

    /// The bytes that follow a record of version 0.1.0, if it was profiled.
    pub fn get_v1_profile(&self) -> Option<&[u8]> {
        let (record, profile) = Record::from_bytes(self.mapping.as_ref()?)?;
        (record.magic.load(Relaxed) == MAGIC_V1).then_some(profile)
    }

    pub fn served_blocks(&self) -> u64 {
        self.record.served_blocks.load(Relaxed)
    }

    /// A sampled block replaces a pooled one, and may have been the only allocation.
    pub fn is_pooled(&self) -> bool {
        let has_pooled_sample = |it: &Profile| it.stacks().any(|(stack, _)| it.is_pooled(stack));
        self.served_blocks() > 0 || self.get_profile().is_some_and(has_pooled_sample)
    }

    pub fn is_alive(&self) -> bool {
        signals::send(self.pid, 0)
    }

    /// Returns the bit set of the `--only` names that have matched, if `--only` is in effect.
    pub fn matched_names(&self) -> Option<u64> {
        let pools_only_some = self.record.pools_only_some.load(Relaxed) != 0;
        pools_only_some.then(|| self.record.matched_names.load(Relaxed))
    }

    pub fn get_unpooled_reason(&self) -> Option<&'static str> {
        (!self.is_pooled()).then(|| match self.record.state().and_then(State::get_off_reason) {
            Some(reason) => reason,
            None if self.matched_names() == Some(0) => "--only named none of its modules",
            None => "the library loaded, but no small allocation reached it",
        })
    }
}

pub fn load_time(nanoseconds_since_1970: &AtomicU64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanoseconds_since_1970.load(Relaxed))
}
