//! Analyzes a profiled process: whether its memory grows, and in which parts, stacks and modules.

mod debug_files;
mod heap;
pub mod memory;
mod module_files;
mod modules;
pub mod pprof;
pub mod recording;
mod stacks;
mod symbols;
mod trend;
mod verdict;
mod version1;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::heap::{Heap, MAX_CLASS_SIZE};
use self::memory::MemoryLog;
pub use self::modules::Modules;
pub use self::stacks::{NO_STACK, Ranking, Stack};
use self::symbols::{Symbols, get_file_name};
pub use self::verdict::Verdict;
use crate::inspect::{Bypass, Program, find_bypasses};
use crate::store::records::{ProcessRecord, RecordDirectory};
use crate::text;

const MAX_PRINTED_STACKS: usize = 3;
const MAX_PRINTED_FRAMES: usize = 8;
const MAX_NAME_WIDTH: usize = 120;
/// A log that ends this long before the profile does was left by a command that was killed.
const MAX_LOG_LAG_SECONDS: f64 = 10.0;

#[derive(Serialize)]
pub struct Profile {
    program: String,
    pid: libc::pid_t,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// `None` if no allocation was seen.
    #[serde(flatten)]
    pub heap: Option<Heap>,
    #[serde(flatten)]
    pub modules: Modules,
    /// By growth, and then by live bytes.
    pub stacks: Vec<Stack>,
    /// The same, as they are shown to a person.
    #[serde(skip)]
    pub collapsed_stacks: Vec<Stack>,
    /// Why frames have no names.
    pub notes: Vec<String>,
}

impl Profile {
    /// Without `symbols`, the profile has no stacks and no modules.
    fn new(
        process: Option<&ProcessRecord>,
        log: &MemoryLog,
        symbols: Option<&mut Symbols>,
    ) -> Self {
        let heap = process.and_then(|it| Heap::from_record(it, (log.seconds * 1e3) as u64));
        let verdict = Verdict::new(heap.as_ref(), log, || {
            process.and_then(find_runtimes).unwrap_or_default()
        });
        let mut profile = Self {
            program: process.map(|it| it.program.display().to_string()).unwrap_or_default(),
            pid: process.map_or(0, |it| it.pid),
            verdict,
            heap,
            modules: Modules::default(),
            stacks: Vec::new(),
            collapsed_stacks: Vec::new(),
            notes: Vec::new(),
        };
        if let (Some(process), Some(heap), Some(symbols)) = (process, &profile.heap, symbols)
            && let Some(samples) = process.get_profile()
        {
            let stacks = stacks::symbolize(process, samples, heap, symbols);
            profile.modules = Modules::from_stacks(&stacks, samples, heap.pooled_allocations);
            profile.stacks = stacks::merge(stacks.into_iter().map(|(_, stack)| stack));
            profile.collapsed_stacks =
                stacks::merge(profile.stacks.iter().map(|it| it.collapse(&profile.program)));
            profile.notes = symbols.describe_missing_files();
        }
        profile
    }

    /// Reads the latest process that may be a game, or else the one that allocated most.
    pub fn from_directory(directory: &Path, symbol_directories: &[PathBuf]) -> Result<Self> {
        let name = directory.display();
        std::fs::read_dir(directory).with_context(|| format!("cannot read a profile in {name}"))?;
        let records = RecordDirectory::new(directory.into(), SystemTime::UNIX_EPOCH).read_all();
        let get_rank = |it: &ProcessRecord| {
            let (started_at, count) = match it.get_profile() {
                Some(samples) => (&samples.started_at, samples.samples.load(Relaxed)),
                None => (&it.record.started_at, it.get_v1_profile().map(|_| it.served_blocks())?),
            };
            let log_seconds = MemoryLog::load(directory, it).map_or(0, |log| log.seconds as u64);
            let rank = (it.record.is_large().then(|| started_at.load(Relaxed)), log_seconds, count);
            (it.is_pooled() || log_seconds * 1000 >= trend::MIN_RUN_MS).then_some(rank)
        };
        let ranked = records.iter().filter_map(|it| Some((get_rank(it)?, it)));
        let (_, process) = ranked.max_by_key(|(rank, _)| *rank).with_context(|| {
            format!(
                "cannot read a profile in {name}: no .record file there contains one; run the \
                 program with TINYMEMMGR_PROFILE=1"
            )
        })?;

        let seconds = get_recorded_seconds(process);
        let log = MemoryLog::load(directory, process);
        let log = log.filter(|log| log.seconds + MAX_LOG_LAG_SECONDS >= seconds);
        let log = log.unwrap_or(MemoryLog { seconds, ..MemoryLog::default() });
        let mut symbols = Symbols::new(directory, symbol_directories);
        let mut profile = Self::new(Some(process), &log, Some(&mut symbols));
        if let Some(modules) = version1::read_modules(process) {
            profile.modules = modules;
            profile.verdict.sentences = vec!["Version 0.1.0 recorded no growth over time.".into()];
        }
        Ok(profile)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Verdict { sentences, seconds, .. } = &self.verdict;
        write!(out, "{} (pid {})", text::escape_controls(&self.program), self.pid)?;
        match &self.heap {
            Some(heap) => writeln!(
                out,
                " was pooled for {}.\n{}",
                text::format_seconds(*seconds),
                heap.describe()
            ),
            None => writeln!(out),
        }?;
        writeln!(out, "\n{}", sentences.join("\n"))?;
        write_table(out, Verdict::COLUMNS, self.verdict.format_rows())?;
        for ranking in Ranking::ALL {
            let ranked = ranking.rank(&self.collapsed_stacks);
            if !ranked.is_empty() {
                writeln!(out, "\n{}", ranking.title())?;
            }
            for stack in ranked.into_iter().take(MAX_PRINTED_STACKS) {
                writeln!(out, "  {}", ranking.format_headline(stack, &self.stacks, *seconds))?;
                for line in stack.format_lines(MAX_PRINTED_FRAMES, MAX_NAME_WIDTH) {
                    writeln!(out, "      {line}")?;
                }
            }
        }
        if !self.modules.modules.is_empty() {
            write!(out, "\n{}", Modules::TITLE)?;
            let rows = self.modules.modules.iter().map(|module| module.format_row());
            write_table(out, Modules::COLUMNS, rows.collect())?;
        }
        writeln!(out)?;
        let mut notes = self.modules.list_notes().chain(self.notes.iter().cloned());
        notes.try_for_each(|note| writeln!(out, "{}", text::escape_controls(&note)))
    }
}

/// Writes a line break and then the table, unless it has no rows.
fn write_table<const N: usize>(
    out: &mut fmt::Formatter<'_>,
    columns: [&str; N],
    rows: Vec<[String; N]>,
) -> fmt::Result {
    let header = (!rows.is_empty()).then(|| columns.map(String::from));
    let rows: Vec<_> = header.into_iter().chain(rows).collect();
    let get_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    for row in &rows {
        write!(out, "\n  {:<1$}", row[0], get_width(0).unwrap_or(0))?;
        for (column, cell) in row.iter().enumerate().skip(1) {
            write!(out, "  {cell:>0$}", get_width(column).unwrap_or(0))?;
        }
    }
    if rows.is_empty() { Ok(()) } else { writeln!(out) }
}

/// The process's age at its last sample, slow path or exit.
fn get_recorded_seconds(process: &ProcessRecord) -> f64 {
    process.get_profile().map_or(0.0, |samples| samples.elapsed_ms.load(Relaxed) as f64 / 1e3)
}

/// Applies `doctor`'s detection to the program and to every module that it loaded.
fn find_runtimes(process: &ProcessRecord) -> Option<Vec<Bypass>> {
    let samples = process.get_profile()?;
    let paths = samples.modules().map(|(_, it)| samples.get_path(it).collect::<Vec<_>>());
    let names: Vec<_> =
        paths.map(|it| get_file_name(&String::from_utf8_lossy(&it)).into()).collect();
    find_bypasses(&Program::from_path(&process.program).ok()?, &names).ok()
}
