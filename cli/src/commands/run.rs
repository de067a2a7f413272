//! `tinymemmgr run`, which calls `exec` unless it has work to do after the program exits.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueHint};

use crate::inspect::InjectionError;
use crate::launch::process_table::ProcessTable;
use crate::launch::settings::PoolFlags;
use crate::launch::{Launch, hint, skip_assignments};
use crate::os::signals;
#[cfg(feature = "profile")]
use crate::profile::recording::Recording;
#[cfg(feature = "profile")]
use crate::report::Report;
use crate::store::history::{Entry, Note};
use crate::store::records::RecordDirectory;
use crate::{measure, text};

// The exit statuses that `env` and `timeout` use for their own failures.
const FAILED: i32 = 125;
const CANNOT_START: i32 = 126;
const NOT_FOUND: i32 = 127;

#[derive(Args)]
pub struct Run {
    /// Fail unless the pool serves the game, or the process whose executable is called NAME
    #[arg(long, value_name = "NAME", num_args = 0..=1, require_equals = true)]
    require: Option<Option<OsString>>,
    /// Write a page about the program's memory, with the profile on
    #[cfg_attr(feature = "profile", arg(long, value_name = "FILE.html"))]
    #[cfg_attr(not(feature = "profile"), arg(skip))]
    report: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolFlags,
    /// Any NAME=value variables, then a command, a path or an .app bundle, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command_line: Vec<OsString>,
}

/// An error and its exit status.
struct Failure(i32, anyhow::Error);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(FAILED, error)
    }
}

/// Reports problems both on stderr and in the history that `status` reads.
struct Log {
    /// A program starts even if the history cannot be written.
    entry: Option<Entry>,
    note: Note,
}

impl Log {
    fn create(program: String) -> Self {
        Self { entry: Entry::create().ok(), note: Note { program, ..Note::default() } }
    }

    fn log_warning(&mut self, problem: String) {
        text::print_warning(&problem);
        self.note.problem = Some(problem);
        self.save();
    }

    fn save(&self) {
        let _ = self.entry.as_ref().map(|entry| entry.write_note(&self.note));
    }
}

/// A mistake in a Steam launch option would otherwise leave no trace.
pub fn record_usage_error(error: &clap::Error) {
    let mut log = Log::create("tinymemmgr run".into());
    log.note.problem = error.to_string().lines().next().map(Into::into);
    log.save();
}

impl Run {
    pub fn execute(self) -> i32 {
        // A closed stderr must not keep the program from starting.
        signals::install_empty_handler(libc::SIGPIPE);
        let program =
            skip_assignments(&self.command_line).first().map(|it| it.display().to_string());
        let mut log = Log::create(program.unwrap_or("tinymemmgr run".into()));
        self.launch(&mut log).unwrap_or_else(|Failure(status, error)| {
            let error =
                if status == FAILED { error } else { hint::add_hint(error, &self.command_line) };
            log.log_warning(format!("{error:#}"));
            status
        })
    }

    fn launch(&self, log: &mut Log) -> Result<i32, Failure> {
        let launch =
            Launch::new(&self.command_line, self.pool.keep_rosetta).map_err(to_start_failure)?;
        let game = launch.game.outermost_path();
        log.note.program = std::path::absolute(game).unwrap_or_default().display().to_string();
        log.save();

        let (mut command, launch_error) = self.build_command(&launch, log)?;
        self.pool.settings.apply_to(&mut command);
        let needs_records = self.require.is_some() || self.report.is_some();
        let waits = needs_records || self.pool.settings.get_value("only").is_some();
        let records = self.create_records(&mut command, waits, log.entry.as_ref());
        if let (Err(error), Some(_)) = (&records, self.pool.settings.get_value("record"))
            && !needs_records
        {
            log.log_warning(format!("{error:#}"));
        }
        if !waits || (records.is_err() && !needs_records) {
            let error = anyhow!(command.exec()).context(format!("cannot start {}", game.display()));
            return Err(to_start_failure(error));
        }

        let records = records?;
        let (status, process_table) = match &self.report {
            #[cfg(feature = "profile")]
            Some(path) => self.run_with_report(command, &records, Report::create(path)?, log)?,
            _ => {
                let status =
                    measure::run_unsampled_in_foreground(command).map_err(to_start_failure)?;
                (status, ProcessTable::from_records(records.read_all()))
            }
        };
        log.note.wait_status = Some(status.into_raw());
        log.save();
        if let Some(problem) = self.pool.settings.describe_unmatched_names(&records.read_all()) {
            log.log_warning(problem);
        }
        let requirement = match &self.require {
            Some(Some(name)) => process_table.require_named(name),
            Some(None) => process_table.require_game(launch_error),
            None => Ok(()),
        };
        if let Err(error) = requirement {
            if status.success() {
                return Err(error.into());
            }
            log.log_warning(format!("{error:#}"));
        }
        Ok(status.code().unwrap_or_else(|| {
            let signal = status.signal().unwrap_or_default();
            signals::reraise_signal(signal);
            128 + signal
        }))
    }

    /// Sets `command`'s record directory. A launch that `waits` reads the records itself, so it
    /// needs them even without a history entry.
    fn create_records(
        &self,
        command: &mut Command,
        waits: bool,
        entry: Option<&Entry>,
    ) -> Result<RecordDirectory> {
        let is_chosen = self.pool.settings.get_value("record").is_some();
        ensure!(waits || is_chosen || entry.is_some(), "the records would have no reader");
        let default = entry.filter(|_| !waits).map(Entry::get_record_path);
        let mut records = self.pool.settings.set_record_directory(command, default)?;
        // The program starts even if `status` cannot show it.
        let _ = entry.map(|entry| entry.link(&mut records));
        Ok(records)
    }

    /// Builds the command, with the pool if it can be injected. Otherwise this warns, or fails
    /// under `--require`. A launcher's error is returned, since its child may load the pool.
    fn build_command(
        &self,
        launch: &Launch,
        log: &mut Log,
    ) -> Result<(Command, Option<String>), Failure> {
        let game = launch.game.outermost_path();
        let attempt = self.pool.get_library_path().and_then(|library| {
            let mut errors = launch.find_launch_errors(&library)?;
            launch.add_selftest_error(&library, &mut errors);
            let is_safe = errors.iter().all(InjectionError::allows_injection);
            Ok((launch.build_command(is_safe.then_some(&library))?, errors))
        });
        let (command, reason) = match attempt {
            Err(error) => (launch.build_command(None)?, format!("{error:#}")),
            Ok((command, errors)) => {
                let most_severe =
                    errors.iter().min_by_key(|it| (!it.is_fatal(), it.allows_injection()));
                let Some(most_severe) = most_severe else { return Ok((command, None)) };
                let reason = most_severe.describe(&launch.game);
                if most_severe.is_fatal() {
                    let error = anyhow!("cannot start {}: {reason}", game.display());
                    return Err(Failure(CANNOT_START, error));
                }
                if self.require.is_some() && errors.iter().all(InjectionError::allows_children) {
                    return Ok((command, Some(reason)));
                }
                (command, reason)
            }
        };
        let problem = format!("cannot pool {}: {reason}", game.display());
        if self.require.is_some() {
            return Err(anyhow!(problem).into());
        }
        log.log_warning(problem);
        Ok((command, None))
    }

    #[cfg(feature = "profile")]
    fn run_with_report(
        &self,
        mut command: Command,
        records: &RecordDirectory,
        mut report: Report,
        log: &mut Log,
    ) -> Result<(ExitStatus, ProcessTable), Failure> {
        let mut recording = Recording::new(&mut command, records.clone());
        let run = recording
            .run_in_foreground(command, |recording| {
                report.refresh_if_due(&self.command_line, recording)
            })
            .map_err(to_start_failure)?;
        match report.write(&self.command_line, &recording, None) {
            Err(error) if run.status.success() => return Err(error.into()),
            Err(error) => log.log_warning(format!("{error:#}")),
            Ok(()) => {}
        }
        Ok((run.status, recording.get_process_table()))
    }
}

fn to_start_failure(error: anyhow::Error) -> Failure {
    let is_missing = |cause: &io::Error| cause.kind() == io::ErrorKind::NotFound;
    let status =
        if error.downcast_ref().is_some_and(is_missing) { NOT_FOUND } else { CANNOT_START };
    Failure(status, error)
}
