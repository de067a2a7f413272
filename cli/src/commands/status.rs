//! `tinymemmgr status`.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::inspect::is_shell;
use crate::launch::process_table::{ExecImage, ProcessEntry, ProcessTable};
use crate::output;
use crate::store::history::{self, Entry, Note};
use crate::store::records::ProcessRecord;
use crate::text::{self, escape_controls};

/// A build starts thousands of processes, which only the JSON lists in full.
const MAX_PROCESSES_SHOWN: usize = 8;

#[derive(Args)]
pub struct Status {
    /// How many launches to show, newest first
    #[arg(long, short = 'n', value_name = "N", default_value_t = 5)]
    last: usize,
    /// Print them as JSON, with every process
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Launches {
    launches: Vec<Launch>,
}

#[derive(Serialize)]
struct Launch {
    program: String,
    started_at: String,
    #[serde(skip)]
    age: Duration,
    is_running: bool,
    is_pooled: bool,
    problem: Option<String>,
    /// The warning or error that the launch printed.
    note: Option<String>,
    /// The process to which `is_pooled` refers.
    game_pid: Option<libc::pid_t>,
    #[serde(skip)]
    subject: &'static str,
    /// How the pooled game ended, if that was by a signal or without calling `exit`.
    abnormal_end: Option<String>,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    pid: libc::pid_t,
    program: String,
    is_pooled: bool,
    why_not: Option<String>,
    #[serde(skip)]
    verdict: &'static str,
    served_blocks: u64,
    peak_pool_bytes: u64,
    /// The programs that the process executed before this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<Process>,
}

impl Status {
    pub fn execute(self) -> Result<()> {
        let entries = history::list_entries()?;
        let launches = entries.iter().filter_map(|entry| Launch::from_entry(entry, &entries));
        let launches = launches.take(self.last).collect();
        output::print_output(&Launches { launches }, self.json)
    }
}

impl Launch {
    fn from_entry(entry: &Entry, all: &[Entry]) -> Option<Self> {
        let (note, records) = (entry.read_note()?, entry.get_records());
        let process_table = ProcessTable::from_records(entry.read_nested_records(all));
        let lost = (!records.path().exists()).then(|| "its records are gone".to_owned());
        let game = process_table.find_game();
        let why_not = process_table.get_unpooled_reason(note.problem.clone().or(lost));
        let abnormal_end =
            game.and_then(|game| describe_abnormal_end(entry, &note, game, &process_table));
        Some(Self {
            subject: process_table.get_subject(),
            abnormal_end,
            program: note.program,
            started_at: humantime::format_rfc3339_seconds(entry.started_at).to_string(),
            age: entry.started_at.elapsed().unwrap_or_default(),
            is_running: entry.is_running(),
            is_pooled: why_not.is_none(),
            problem: why_not.or(note.problem.clone()),
            note: note.problem,
            game_pid: game.map(|game| game.pid),
            processes: process_table.entries().iter().map(Process::from_entry).collect(),
        })
    }
}

/// A plain `run` has no parent process to collect the status, so there the evidence is a record
/// that the library's exit handler did not mark. Shells skip that handler by calling `_exit`.
fn describe_abnormal_end(
    entry: &Entry,
    note: &Note,
    game: &ExecImage,
    table: &ProcessTable,
) -> Option<String> {
    let record = game.record().filter(|_| game.is_pooled())?;
    let is_first_process = table.entries().first().is_some_and(|it| it.last.pid == game.pid);
    if let Some(status) = note.wait_status.filter(|_| is_first_process).map(ExitStatus::from_raw) {
        return status.signal().map(|_| format!("it ended with {status}"));
    }
    let has_ended = !entry.is_running() && !record.is_alive();
    (has_ended && record.record.is_exit_pending() && !is_shell(&game.program))
        .then(|| "it ended without calling exit(), as it does on a crash or a kill".into())
}

impl Process {
    fn from_entry(entry: &ProcessEntry) -> Self {
        Self {
            earlier: entry.earlier.iter().map(Self::from_image).collect(),
            ..Self::from_image(&entry.last)
        }
    }

    fn from_image(image: &ExecImage) -> Self {
        Self {
            pid: image.pid,
            program: image.program.display().to_string(),
            is_pooled: image.is_pooled(),
            why_not: image.get_unpooled_reason(),
            verdict: image.get_verdict(),
            served_blocks: image.record().map_or(0, ProcessRecord::served_blocks),
            peak_pool_bytes: image.peak_bytes(),
            earlier: Vec::new(),
        }
    }
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = format!("{} (pid {})", escape_controls(&self.program), self.pid);
        let peak = text::format_bytes(self.peak_pool_bytes as f64);
        match &self.why_not {
            None => write!(out, "pooled: {name}, up to {peak} in the pool"),
            Some(reason) => write!(out, "{}: {name}: {}", self.verdict, escape_controls(reason)),
        }
    }
}

impl fmt::Display for Launches {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.launches.is_empty() {
            writeln!(out, "No launches yet. Start one with: tinymemmgr run PROGRAM")?;
        }
        self.launches.iter().try_for_each(|launch| writeln!(out, "{launch}"))
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (program, age) = (escape_controls(&self.program), indicatif::HumanDuration(self.age));
        let running = if self.is_running { ", still running" } else { "" };
        writeln!(out, "{program} ({age} ago{running})")?;
        let (game, mut processes): (Vec<_>, Vec<_>) =
            self.processes.iter().partition(|process| Some(process.pid) == self.game_pid);
        game.iter().try_for_each(|game| writeln!(out, "  the {} was {game}", self.subject))?;
        if let Some(abnormal_end) = &self.abnormal_end {
            writeln!(out, "  {abnormal_end}. To try without the pool, add --off after run")?;
        }
        let is_new = |note: &&String| {
            !game.iter().flat_map(|game| &game.why_not).any(|reason| note.contains(reason))
        };
        if game.is_empty() {
            self.problem.iter().try_for_each(|reason| {
                writeln!(out, "  not pooled: {}", escape_controls(reason))
            })?;
        } else if let Some(note) = self.note.as_ref().filter(is_new) {
            writeln!(out, "  note: {}", escape_controls(note))?;
        }
        processes.sort_by_key(|process| std::cmp::Reverse(process.peak_pool_bytes));
        for process in processes.iter().take(MAX_PROCESSES_SHOWN) {
            writeln!(out, "  {process}")?;
        }
        match processes.len().saturating_sub(MAX_PROCESSES_SHOWN) {
            0 => Ok(()),
            more => writeln!(out, "  and {more} more, which --json lists"),
        }
    }
}
