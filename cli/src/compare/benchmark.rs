//! One run of a comparison's program.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::compare::allocator::AllocatorConfig;
use crate::compare::{FramePattern, Game, Log, MangoHud, OutputMetric, Run};
use crate::launch::Launch;
use crate::launch::process_table::ProcessTable;
use crate::measure::{self, Measurement, ProcessTree};
#[cfg(feature = "profile")]
use crate::profile::recording::Recording;
use crate::store::records::RecordDirectory;
use crate::text;

/// The number of trailing lines of a failed run's output that are shown.
const TAIL_LINE_COUNT: usize = 10;

pub enum FrameSource {
    Output(FramePattern),
    MangoHud(MangoHud),
}

/// The configuration that all runs share.
pub struct BenchmarkConfig {
    pub launch: Launch,
    pub prepare: Option<OsString>,
    pub duration: Option<Duration>,
    pub metrics: Vec<OutputMetric>,
    pub frames: Option<FrameSource>,
    /// The game's executable, by which MangoHud selects its configuration file.
    pub game_path: PathBuf,
    /// An exit status that counts as success, besides 0.
    pub accepted_status: Option<ExitStatus>,
}

impl BenchmarkConfig {
    pub fn prepare(&self) -> Result<()> {
        let Some(prepare) = &self.prepare else { return Ok(()) };
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(prepare).stdout(io::stderr());
        let status =
            measure::run_unsampled_in_foreground(shell).context("cannot start --prepare")?;
        ensure!(status.success(), "--prepare failed with {status}");
        Ok(())
    }

    /// Runs the program on the `system` allocator, untimed, and returns its exit status if it failed.
    pub fn probe_failure(&self, system: &AllocatorConfig) -> Result<Option<ExitStatus>> {
        self.prepare()?;
        let (run, _) = self.measure(system.build_command(&self.launch)?, |_| {})?;
        Ok((!run.succeeded()).then_some(run.status))
    }

    /// An untimed run that warms the caches, and proves that `pool` serves the game. If it fails, a
    /// run on `system` shows whether the allocator is the cause.
    pub fn warm_up(&self, pool: &AllocatorConfig, system: &AllocatorConfig) -> Result<Game> {
        let (command, records) = self.build_recorded_command(pool)?;
        let (run, log) = self.measure(command, |_| {})?;
        if let Err(error) = self.check_status(&run, pool) {
            match self.probe_failure(system)? {
                Some(status) if status == run.status => bail!(
                    "{error}, and so did a run on the system allocator. If the program normally \
                     ends that way, add --ignore-failure"
                ),
                Some(status) => bail!("{error}, and a run on the system allocator with {status}"),
                None => bail!("{error}, but a run on the system allocator succeeded"),
            }
        }
        let process_table = ProcessTable::from_records(records.read_all())
            .with_busiest_process(run.busiest_process.as_ref());
        let launch_error = pool.injection_error.as_ref().map(|it| it.describe(&self.launch.game));
        process_table
            .require_game(launch_error)
            .with_context(|| format!("cannot compare {}", pool.name))?;
        self.parse_run(run, log)?;
        let path = process_table.find_game().map(|game| game.program.clone()).unwrap_or_default();
        Ok(Game { path, subject: process_table.get_subject() })
    }

    /// An untimed run of the pool with the profile on.
    #[cfg(feature = "profile")]
    pub fn run_profiled(&self, pool: &AllocatorConfig) -> Result<Recording> {
        let (mut command, records) = self.build_recorded_command(pool)?;
        let mut recording = Recording::new(&mut command, records);
        let (measurement, _) = self.measure(command, |tree| recording.observe(tree))?;
        self.check_status(&measurement, pool)?;
        recording.finish(&measurement);
        Ok(recording)
    }

    /// A timed run. The caller calls [`Self::prepare`] first.
    pub fn run_timed(&self, allocator: &AllocatorConfig) -> Result<Run> {
        let (run, log) = self.measure(allocator.build_command(&self.launch)?, |_| {})?;
        self.check_status(&run, allocator)?;
        self.parse_run(run, log).with_context(|| format!("on the {} allocator", allocator.name))
    }

    fn build_recorded_command(&self, pool: &AllocatorConfig) -> Result<(Command, RecordDirectory)> {
        self.prepare()?;
        let mut command = pool.build_command(&self.launch)?;
        let records =
            pool.settings.clone().unwrap_or_default().set_record_directory(&mut command, None)?;
        Ok((command, records))
    }

    fn measure(
        &self,
        mut command: Command,
        mut observe: impl FnMut(&mut ProcessTree),
    ) -> Result<(Measurement, Option<Log>)> {
        let log = match &self.frames {
            Some(FrameSource::MangoHud(hud)) => {
                Some(hud.start_log(&mut command, &self.game_path, self.duration)?)
            }
            _ => None,
        };
        let limit = log.as_ref().map_or(self.duration, Log::get_timeout);
        let run = measure::measure(command, limit, |tree| {
            observe(tree);
            if log.as_ref().is_some_and(Log::is_complete) {
                tree.end_early();
            }
        })?;
        Ok((run, log))
    }

    /// If the run failed, prints the end of its output and returns an error.
    fn check_status(&self, run: &Measurement, allocator: &AllocatorConfig) -> Result<()> {
        if run.succeeded() || self.accepted_status == Some(run.status) {
            return Ok(());
        }
        for output in [&run.stdout, &run.stderr] {
            let lines: Vec<&str> = output.lines().collect();
            for line in &lines[lines.len().saturating_sub(TAIL_LINE_COUNT)..] {
                writeln!(io::stderr(), "{}", text::escape_controls(line))?;
            }
        }
        bail!("the run on the {} allocator failed with {}", allocator.name, run.status)
    }

    fn parse_run(&self, run: Measurement, log: Option<Log>) -> Result<Run> {
        let metrics = self.metrics.iter().map(|metric| metric.find(&run)).collect::<Result<_>>()?;
        let frames = match &self.frames {
            Some(FrameSource::Output(pattern)) => Some(pattern.find(&run)?),
            _ => log.as_ref().map(Log::read_frames).transpose()?,
        };
        let measurement = Measurement { stdout: String::new(), stderr: String::new(), ..run };
        Ok(Run { measurement, metrics, frames, pair: None })
    }
}
