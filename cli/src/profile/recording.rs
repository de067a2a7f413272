//! Follows the game through a profiled run, and samples its memory.

use std::cell::{OnceCell, RefCell};
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tinymemmgr_protocol::profile::Profile as Samples;
use tinymemmgr_protocol::record::{Record, is_system_tool};
use tinymemmgr_protocol::settings::PREFIX;

use super::Profile;
use super::memory::{MemoryLog, MemorySample};
use super::module_files::ModuleFiles;
use super::symbols::Symbols;
use super::trend::MIN_RUN_MS;
use crate::inspect::is_shell;
use crate::launch::process_table::ProcessTable;
use crate::measure::{self, GroupMode, Measurement, Process, ProcessTree};
use crate::os::regions;
use crate::store::records::{self, ProcessRecord, RecordDirectory};
use crate::text;

/// Reading the memory regions may take one part in this many of one processor's time...
const OVERHEAD_DIVISOR: u32 = 200;
/// ...but a run of any length gets about this many samples in its second half.
const MIN_SAMPLE_COUNT: u32 = 10;
/// The log is saved this often, in case the command is killed along with the game.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// A copy of the game that starts this soon before the game exits is its daemon.
const HANDOVER_WINDOW: Duration = Duration::from_secs(1);

/// The state that belongs to the process being followed.
#[derive(Default)]
struct Target {
    /// Its latest record, if it loaded the library.
    record: Option<ProcessRecord>,
    /// The run's elapsed seconds at which it started.
    start_seconds: f64,
    log: MemoryLog,
    next_sample_time: Duration,
    next_save_time: Duration,
    module_files: ModuleFiles,
    symbols: RefCell<Option<Symbols>>,
    last_seen_at: Option<SystemTime>,
    has_exited: bool,
    is_announced: bool,
}

pub struct Recording {
    records: RecordDirectory,
    /// Where to search for debug files, besides the usual places.
    pub symbol_directories: Vec<PathBuf>,
    /// Ends the run once the game has run for this long.
    pub duration: Option<Duration>,
    busiest_process: Option<Process>,
    target: Target,
    final_profile: OnceCell<Rc<Profile>>,
    pub wall: Duration,
    pub cpu: Duration,
    /// How the run ended, once it has.
    pub end: Option<String>,
}

impl Recording {
    /// Turns the profile on in `command`, which is to write its records to `records`.
    pub fn new(command: &mut Command, records: RecordDirectory) -> Self {
        command.env(format!("{PREFIX}PROFILE"), "1");
        Self {
            records,
            symbol_directories: Vec::new(),
            duration: None,
            busiest_process: None,
            target: Target::default(),
            final_profile: OnceCell::new(),
            wall: Duration::ZERO,
            cpu: Duration::ZERO,
            end: None,
        }
    }

    /// Fails with the system's reason if a profile cannot be written. The library fails silently.
    pub fn check_directory(&self) -> Result<()> {
        let (directory, size) = (self.records.path(), size_of::<Record>() + size_of::<Samples>());
        let written =
            tempfile::tempfile_in(directory).and_then(|mut it| it.write_all(&vec![0; size]));
        written.with_context(|| {
            let (size, directory) = (text::format_bytes(size as f64), directory.display());
            format!("cannot write a profile of {size} in {directory} (--record DIR names another)")
        })
    }

    /// Runs `command` until the game ends, calling `on_sample` after each sample.
    pub fn run_in_foreground(
        &mut self,
        command: Command,
        mut on_sample: impl FnMut(&Self),
    ) -> Result<Measurement> {
        let measurement = measure::watch(command, GroupMode::Foreground, |tree| {
            self.observe(tree);
            self.follow_detached_game(tree);
            // The game's own age decides, unless it started late.
            let age = self.target.log.seconds.max(self.wall.as_secs_f64() - 1.0);
            if self.duration.is_some_and(|duration| age >= duration.as_secs_f64()) {
                tree.end_early();
            }
            on_sample(self);
        })?;
        self.finish(&measurement);
        Ok(measurement)
    }

    pub fn observe(&mut self, tree: &mut ProcessTree) {
        self.records.poll_new_pids().into_iter().for_each(|pid| tree.adopt(pid));
        (self.wall, self.cpu) = (tree.elapsed(), tree.cpu());
        let Some(process) = tree.find_busiest_process() else { return };
        if self.busiest_process.replace(process.clone()).is_none_or(|it| it.pid != process.pid) {
            self.target = Target::default();
        }
        self.set_record(self.records.read_by_pid(process.pid));
        self.records.drop_idle_profiles();
        if !tree.is_live(process.pid) {
            return;
        }

        let target = &mut self.target;
        target.last_seen_at = Some(SystemTime::now());
        target.log.seconds = self.wall.as_secs_f64() - target.start_seconds;
        target.log.peak_bytes = target.log.peak_bytes.max(process.peak_bytes);
        target.record.iter().for_each(|record| target.module_files.open_new_modules(record));
        let start_time = Instant::now();
        if self.wall >= target.next_sample_time
            && let Some(usage) = regions::read_usage(process.pid)
        {
            target.log.peak_bytes = target.log.peak_bytes.max(usage.total);
            let sample = MemorySample::new(usage, target.record.as_ref());
            target.log.samples.push(target.log.seconds, sample);
            let age = Duration::from_secs_f64(target.log.seconds.max(2.0));
            let interval =
                (start_time.elapsed() * OVERHEAD_DIVISOR).min(age / 2 / MIN_SAMPLE_COUNT);
            target.next_sample_time = self.wall + interval;
        }
        if self.wall >= target.next_save_time && target.log.seconds >= 1.0 {
            target.next_save_time = self.wall + SAVE_INTERVAL;
            self.save();
        }
    }

    /// Takes the final values, which the record holds however the process ended.
    pub fn finish(&mut self, measurement: &Measurement) {
        (self.wall, self.cpu) = (measurement.wall, measurement.cpu);
        let busiest_pid = self.busiest_process.as_ref().map(|process| process.pid);
        // In a run of a few samples, the busiest process may be the shell before the game.
        let game_pid = self.get_process_table().find_game().map(|game| game.pid).or(busiest_pid);
        self.set_record(game_pid.and_then(|pid| self.records.read_by_pid(pid)));
        let log = &mut self.target.log;
        if busiest_pid.is_none_or(|pid| Some(pid) == game_pid) {
            log.peak_bytes = log.peak_bytes.max(measurement.peak_bytes);
        }
        if let Some(record) = self.target.record.as_ref().filter(|_| !measurement.reached_limit) {
            log.seconds = log.seconds.max(super::get_recorded_seconds(record));
        }
        self.end = Some(match measurement.reached_limit {
            true => "the time limit".into(),
            false => measurement.status.to_string(),
        });
        self.save();
    }

    pub fn get_process_table(&self) -> ProcessTable {
        ProcessTable::from_records(self.records.read_all())
            .with_busiest_process(self.busiest_process.as_ref())
    }

    pub fn record(&self) -> Option<&ProcessRecord> {
        self.target.record.as_ref()
    }

    pub fn log(&self) -> &MemoryLog {
        &self.target.log
    }

    pub fn describe_process(&self) -> String {
        match (self.record(), &self.busiest_process) {
            (Some(record), _) => format!("{} (pid {})", record.program.display(), record.pid),
            (None, process) => process.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
        }
    }

    /// Analyzes the run so far. Once it has ended, every caller gets the same profile, with stacks.
    pub fn get_profile(&self, has_stacks: bool) -> Rc<Profile> {
        let analyze = |has_stacks: bool| {
            let mut symbols = self.target.symbols.borrow_mut();
            let create = || Symbols::new(self.records.path(), &self.symbol_directories);
            let symbols = has_stacks.then(|| symbols.get_or_insert_with(create));
            Rc::new(Profile::new(self.record(), self.log(), symbols))
        };
        match self.end {
            Some(_) => self.final_profile.get_or_init(|| analyze(true)).clone(),
            None => analyze(has_stacks),
        }
    }

    /// Starts a new target unless `record` is the current one's.
    fn set_record(&mut self, record: Option<ProcessRecord>) {
        // A new record may be read before its profile has been written and started.
        let get_start_time = |it: &ProcessRecord| {
            let time = records::load_time(&it.get_profile()?.started_at);
            (time != SystemTime::UNIX_EPOCH).then_some(time)
        };
        let get_key = |it: &ProcessRecord| (it.pid, it.started_at, get_start_time(it));
        if record.as_ref().map(get_key) != self.record().map(get_key) {
            let age = record.as_ref().and_then(get_start_time).and_then(|it| it.elapsed().ok());
            let start_seconds = self.wall.as_secs_f64() - age.unwrap_or_default().as_secs_f64();
            self.target = Target { start_seconds, ..Target::default() };
        }
        self.target.record = record;
    }

    /// Keeps the run going for a process that has left its process group: the game's daemon, or
    /// the game itself if only a launcher has run so far.
    fn follow_detached_game(&mut self, tree: &mut ProcessTree) {
        let Some(previous) = &self.busiest_process else { return };
        let has_just_exited = !tree.is_live(previous.pid) && !self.target.has_exited;
        self.target.has_exited |= has_just_exited;
        if tree.is_following() && tree.has_only_detached_processes() {
            if !std::mem::replace(&mut self.target.is_announced, true) {
                let process = self.describe_process();
                text::print_warning(&format!(
                    "following {process}, which has detached; Ctrl-C stops"
                ));
            }
            return;
        }
        if !has_just_exited && !tree.has_only_detached_processes() {
            return;
        }
        let is_daemon = |it: &ProcessRecord| {
            self.record().is_some_and(|game| game.program == it.program && !is_shell(&game.program))
                && self
                    .target
                    .last_seen_at
                    .is_some_and(|time| it.started_at + HANDOVER_WINDOW >= time)
        };
        let is_launched_game = |it: &ProcessRecord| {
            let is_after_launcher = self.target.log.seconds * 1e3 < MIN_RUN_MS as f64
                && self.record().is_none_or(is_tool);
            tree.has_only_detached_processes()
                && !is_tool(it)
                && (it.pid == previous.pid || is_after_launcher)
        };
        let is_successor = |it: &&ProcessRecord| {
            tree.is_live(it.pid)
                && it.record.successor.pid.load(Relaxed) == 0
                && (is_daemon(it) || is_launched_game(it))
        };
        if let Some(game) = self.records.read_all().iter().rfind(is_successor) {
            tree.follow(game.pid);
        }
    }

    fn save(&mut self) {
        let Some(record) = &self.target.record else { return };
        // The verdict needs neither file, so a failure only leaves `--from` without them.
        let _ = self.target.log.save(self.records.path(), record);
        if self.target.module_files.copy_vanished_files(self.records.path()) {
            self.target.symbols = RefCell::default();
        }
    }
}

fn is_tool(process: &ProcessRecord) -> bool {
    is_shell(&process.program) || is_system_tool(process.program.as_os_str().as_encoded_bytes())
}
