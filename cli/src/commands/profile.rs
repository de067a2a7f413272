//! `tinymemmgr profile`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueHint};

use crate::launch::settings::PoolFlags;
use crate::launch::{Launch, hint};
use crate::profile::recording::Recording;
use crate::profile::{self, Verdict, pprof};
use crate::report::Report;
use crate::store::output_file::OutputFile;
use crate::{output, text};

const PPROF_EXTENSIONS: &[&str] = &["pprof", "gz", "pb", "prof", "heap"];
/// The exit status if `--fail-on-growth` or `--max-peak` is not met.
const GATE_FAILED_STATUS: i32 = 1;

#[derive(Args)]
pub struct Profile {
    /// End the program after this long, such as 90s or 10min
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Exit with 1 if memory grows, or if the run cannot tell
    #[arg(long)]
    fail_on_growth: bool,
    /// Exit with 1 if the process's peak memory exceeds this, such as 800MiB or 2GB
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    max_peak: Option<u64>,
    /// Also search this directory for debug files, .dSYM bundles and perf maps. Repeatable
    #[arg(long, value_name = "DIR", value_parser = parse_directory)]
    symbols: Vec<PathBuf>,
    /// End with the --only flags that would pool most of the allocations
    #[arg(long, conflicts_with = "json")]
    suggest_only: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page about the program's memory, with flame graphs
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Also write the stacks in pprof's format
    #[arg(long, value_name = "FILE")]
    pprof: Option<PathBuf>,
    /// Start no program, and read the profile that an earlier run left in this --record directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["command_line", "report", "duration"])]
    from: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolFlags,
    /// A command, a path or an .app bundle, and its arguments. Its output goes to stderr
    #[arg(value_name = "PROGRAM", required_unless_present = "from", trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command_line: Vec<OsString>,
}

struct Outcome {
    profile: Rc<profile::Profile>,
    /// A failure to write the page must not lose the other outputs.
    report_result: Result<()>,
    was_killed: bool,
}

impl Profile {
    /// Returns the exit status.
    pub fn execute(self) -> Result<i32> {
        let create_pprof = |path| OutputFile::create(path, "--pprof", PPROF_EXTENSIONS);
        let pprof_file = self.pprof.as_deref().map(create_pprof).transpose()?;
        let Outcome { profile, report_result, was_killed } = match &self.from {
            Some(directory) => Outcome {
                profile: profile::Profile::from_directory(directory, &self.symbols)?.into(),
                report_result: Ok(()),
                was_killed: false,
            },
            None => self.run_program()?,
        };
        let pprof_result = pprof_file.map_or(Ok(()), |file| {
            file.replace(|out| pprof::write(&profile.stacks, profile.verdict.seconds, out))
        });
        output::print_output(&*profile, self.json)?;
        if self.suggest_only {
            writeln!(io::stdout(), "\n{}", text::escape_controls(&profile.modules.suggest_only()))?;
        }
        let failures = self.list_gate_failures(&profile.verdict, was_killed);
        failures.iter().for_each(|failure| text::print_warning(failure));
        report_result.and(pprof_result)?;
        Ok(if failures.is_empty() { 0 } else { GATE_FAILED_STATUS })
    }

    fn run_program(&self) -> Result<Outcome> {
        let launch = Launch::new(&self.command_line, self.pool.keep_rosetta);
        let launch = launch.map_err(|error| hint::add_hint(error, &self.command_line))?;
        let context = format!("cannot profile {}", launch.game.outermost_path().display());
        let library = self.pool.get_library_path()?;
        let errors = launch.find_launch_errors(&library)?;
        if let Some(error) = errors.iter().find(|error| !error.allows_injection()) {
            bail!("{context}: {}", error.describe(&launch.game));
        }
        let mut report = self.report.as_deref().map(Report::create).transpose()?;

        let mut command = launch.build_command(Some(&library))?;
        self.pool.settings.apply_to(&mut command);
        let records = self.pool.settings.set_record_directory(&mut command, None)?;
        command.stdout(io::stderr());
        let mut recording = Recording::new(&mut command, records.clone());
        (recording.duration, recording.symbol_directories) = (self.duration, self.symbols.clone());
        recording.check_directory()?;
        let run = recording.run_in_foreground(command, |recording| {
            report.iter_mut().for_each(|it| it.refresh_if_due(&self.command_line, recording));
        })?;

        if !run.reached_limit && !run.status.success() {
            text::print_warning(&format!("the program ended with {}", run.status));
        }
        if let Some(problem) = self.pool.settings.describe_unmatched_names(&records.read_all()) {
            text::print_warning(&problem);
        }
        if recording.record().is_none() {
            recording.check_directory()?;
        }
        let profile = recording.get_profile(true);
        let launch_error = errors.first().map(|error| error.describe(&launch.game));
        // A program whose memory all bypasses the pool still gets a verdict on that memory.
        match recording.get_process_table().require_game(launch_error) {
            Err(error)
                if recording.record().is_some() && profile.verdict.is_process_growing.is_some() =>
            {
                text::print_warning(&error.to_string());
            }
            Ok(()) if profile.heap.is_none() => bail!("{context}: the game kept no profile"),
            result => result.context(context)?,
        }
        Ok(Outcome {
            profile,
            report_result: report
                .map_or(Ok(()), |it| it.write(&self.command_line, &recording, None)),
            was_killed: !run.reached_limit && run.status.signal().is_some(),
        })
    }

    fn list_gate_failures(&self, verdict: &Verdict, was_killed: bool) -> Vec<String> {
        let mut failures = Vec::new();
        let is_flat = verdict.is_process_growing == Some(false) && verdict.is_growing != Some(true);
        if self.fail_on_growth && !is_flat {
            failures.push(format!("--fail-on-growth: {}", verdict.sentences.join(" ")));
        }
        match (self.max_peak, verdict.process_peak_bytes) {
            (Some(limit), Some(peak)) if peak > limit => {
                let [peak, limit] = [peak, limit].map(|bytes| text::format_bytes(bytes as f64));
                failures.push(format!("--max-peak: The process peaked at {peak}, above {limit}."));
            }
            (Some(_), None) => failures.push("--max-peak: The peak was not recorded.".into()),
            _ => {}
        }
        if was_killed && (self.fail_on_growth || self.max_peak.is_some()) {
            failures.push("the run does not pass, since a signal ended the program".into());
        }
        failures
    }
}

fn parse_directory(path: &str) -> io::Result<PathBuf> {
    std::fs::read_dir(path).map(|_| path.into())
}
