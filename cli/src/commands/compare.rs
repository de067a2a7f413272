//! `tinymemmgr compare`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, ValueHint};

use crate::compare::allocator::{AllocatorConfig, Variant};
use crate::compare::benchmark::{BenchmarkConfig, FrameSource};
use crate::compare::interleave::run_interleaved;
use crate::compare::pairs::run_pair;
use crate::compare::statistics::MAX_RUNS;
use crate::compare::{
    AllocatorRuns, Comparison, FramePattern, MangoHud, MetricPattern, Role, Run, list_matchups,
};
use crate::launch::settings::PoolFlags;
use crate::launch::{Launch, hint};
use crate::os::signals::SignalForwarder;
#[cfg(feature = "profile")]
use crate::report::Report;
use crate::{output, text};

/// The settings under which a comparison would mislead.
pub const REFUSED_FLAGS: [&str; 3] = ["off", "stats", "count"];
/// The metrics that the terminal shows only with `--verbose`.
const SECONDARY_METRICS: &[&str] = &["system_seconds", "page_faults"];

#[derive(Args)]
pub struct Compare {
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub program: ProgramOptions,
}

/// The flags that `demo` has too.
#[derive(Args)]
pub struct Options {
    /// Timed runs with each allocator
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(2..=MAX_RUNS as u64))]
    runs: usize,
    /// Also measure this allocator's library; may be repeated
    #[arg(long, value_name = "LIBRARY")]
    against: Vec<PathBuf>,
    /// Also measure the pool with these flags, such as '--max-size 512'; may be repeated
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, value_parser = Variant::parse)]
    variant: Vec<Variant>,
    /// Run two allocators at once on one core, which steadies a headless program's CPU time
    #[arg(long)]
    pub pairs: bool,
    /// Also show system time and page faults
    #[arg(long, short)]
    verbose: bool,
    /// Print the metrics as JSON
    #[arg(long)]
    json: bool,
    /// Write an HTML report, after one more run with the profile on
    #[cfg_attr(feature = "profile", arg(long, value_name = "FILE.html"))]
    #[cfg_attr(not(feature = "profile"), arg(skip))]
    report: Option<PathBuf>,
    #[command(flatten)]
    pool: PoolFlags,
}

/// The program, and how to run and read it.
#[derive(Args, Default)]
pub struct ProgramOptions {
    /// A shell command to run before each run, untimed
    #[arg(long, value_name = "COMMAND")]
    pub prepare: Option<OsString>,
    /// Accept a failing exit status, if the program has the same one on the system allocator
    #[arg(long, short)]
    pub ignore_failure: bool,
    /// Also compare a number that the program prints, named by its group as in
    /// 'average: (?<fps>[0-9.]+)'; may be repeated
    #[arg(long, value_name = "REGEX", value_parser = MetricPattern::parse)]
    pub metric: Vec<MetricPattern>,
    /// Measure stutter, through MangoHud or from each frame's milliseconds in the output
    #[arg(long, value_name = "REGEX", num_args = 0..=1, require_equals = true)]
    #[arg(value_parser = FramePattern::parse, conflicts_with = "pairs")]
    pub frames: Option<Option<FramePattern>>,
    /// A longer frame is a hitch, such as 25ms (default: 1.5 times the median, and 8 ms above it)
    #[arg(long, value_name = "TIME", value_parser = parse_hitch, requires = "frames")]
    pub hitch: Option<Duration>,
    /// End each run after this long, such as 30, 90s or 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "pairs")]
    pub duration: Option<Duration>,
    /// Any NAME=value variables, then a command, a path or an .app bundle, and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    pub command_line: Vec<OsString>,
}

impl Compare {
    pub fn execute(self) -> Result<()> {
        self.run(self.create_benchmark()?, SECONDARY_METRICS)
    }

    /// Reports the finished runs even if the comparison ends early. The metrics in `secondary_ids`
    /// are left out of the summary, and out of the table unless `--verbose` is given.
    pub fn run(&self, mut benchmark: BenchmarkConfig, secondary_ids: &[&str]) -> Result<()> {
        let (options, command_line) = (&self.options, &self.program.command_line);
        let Options { pool, variant, against, .. } = options;
        let allocators = AllocatorConfig::list_all(&benchmark.launch, pool, variant, against)
            .map_err(|error| hint::add_hint(error, command_line))?;
        #[cfg(feature = "profile")]
        let report = options.report.as_deref().map(Report::create).transpose()?;

        let forwarder = SignalForwarder::start(false);
        let pools: Vec<_> = allocators.iter().filter(|it| it.settings.is_some()).collect();
        if self.program.ignore_failure {
            benchmark.accepted_status = benchmark.probe_failure(&allocators[0])?;
        }
        let warm_up = |pool: &&AllocatorConfig| benchmark.warm_up(pool, &allocators[0]);
        let game = run_interleaved("Warming up", &pools, 1, warm_up)?[0][0].clone();
        benchmark.game_path.clone_from(&game.path);
        let mut all: Vec<_> =
            allocators.iter().map(|it| AllocatorRuns::new(&it.name, it.role)).collect();
        let result = self.measure(&benchmark, &allocators, &mut all, &forwarder);
        if all.iter().all(|runs| runs.finished.is_empty()) {
            return result;
        }

        let command = command_line.iter().map(|argument| argument.display().to_string()).collect();
        let hitch = self.program.hitch.map(|limit| limit.as_secs_f64());
        let mut comparison = Comparison::new(command, game, &all, &benchmark.metrics, hitch);
        comparison.summarize(secondary_ids, options.verbose);
        comparison.failures.extend(result.as_ref().err().map(|error| format!("{error:#}")));
        output::print_output(&comparison, options.json)?;
        #[cfg(feature = "profile")]
        if let Some(report) = report {
            report.write_comparison(command_line, &comparison, &all)?;
            if result.is_ok() {
                run_interleaved("Profiling", &pools[..1], 1, |pool| {
                    report.write(
                        command_line,
                        &benchmark.run_profiled(pool)?,
                        Some((&comparison, &all)),
                    )
                })?;
            }
        }
        ensure!(comparison.failures.is_empty(), "{}", comparison.failures.join("; "));
        Ok(())
    }

    pub fn create_benchmark(&self) -> Result<BenchmarkConfig> {
        let ProgramOptions { prepare, metric, frames, duration, command_line, .. } = &self.program;
        // In `--frames 't=(\d+)'` the pattern has the form of a variable assignment.
        let first = command_line[0].to_string_lossy();
        let is_pattern = first.split_once('=').is_some_and(|(_, value)| value.contains('('));
        if is_pattern && hint::get_previous_flag(command_line).as_deref() == Some("frames") {
            bail!("for a pattern, type --frames={}", text::quote(&*first));
        }
        let launch = Launch::new(command_line, self.options.pool.keep_rosetta);
        let launch = launch.map_err(|error| hint::add_hint(error, command_line))?;
        Ok(BenchmarkConfig {
            game_path: launch.game.executable.clone(),
            accepted_status: None,
            launch,
            prepare: prepare.clone(),
            duration: *duration,
            metrics: metric.iter().flat_map(MetricPattern::list_metrics).collect(),
            frames: match frames {
                Some(Some(pattern)) => Some(FrameSource::Output(pattern.clone())),
                Some(None) => Some(FrameSource::MangoHud(MangoHud::find()?)),
                None => None,
            },
        })
    }

    /// Appends the timed runs to `all`. A failed rival or variant is excluded from later rounds.
    fn measure(
        &self,
        benchmark: &BenchmarkConfig,
        allocators: &[AllocatorConfig],
        all: &mut [AllocatorRuns],
        forwarder: &SignalForwarder,
    ) -> Result<()> {
        let groups: Vec<Vec<usize>> = match self.options.pairs {
            true => list_matchups(all).into_iter().map(Vec::from).collect(),
            false => (0..all.len()).map(|index| vec![index]).collect(),
        };
        let (time, mut count) = (|&index: &usize| benchmark.run_timed(&allocators[index]), 0);
        let run_group = |group: &Vec<usize>| {
            let round = count / groups.len();
            count += 1;
            if group.iter().any(|&index| all[index].failure.is_some()) {
                return Ok(());
            }
            let results = benchmark.prepare().map(|()| match group[..] {
                [a, b] => {
                    let runs = run_pair(&[a, b], round, time);
                    let paired = |run: Result<Run>| Ok(Run { pair: Some(count), ..run? });
                    [a, b].into_iter().zip(runs.map(paired)).collect()
                }
                _ => vec![(group[0], time(&group[0]))],
            });
            ensure!(forwarder.last_signal().is_none(), "interrupted");
            store_results(results?, all)
        };
        run_interleaved("Measuring", &groups, self.options.runs, run_group).map(drop)
    }
}

/// Stores a group's runs. If one failed, its partner had the whole core, so both are dropped.
fn store_results(results: Vec<(usize, Result<Run>)>, all: &mut [AllocatorRuns]) -> Result<()> {
    let is_complete = results.iter().all(|(_, result)| result.is_ok());
    for (index, result) in results {
        match (result, all[index].role) {
            (Ok(run), _) => all[index].finished.extend(is_complete.then_some(run)),
            (Err(error), Role::System | Role::Pool) => bail!(error),
            (Err(error), _) => all[index].failure = Some(format!("{error:#}")),
        }
    }
    Ok(())
}

fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text)?,
    };
    ensure!(!duration.is_zero(), "expected more than 0");
    Ok(duration)
}

/// Parses a hitch threshold. A number without a unit is in milliseconds.
fn parse_hitch(text: &str) -> Result<Duration> {
    let is_bare = text.parse::<f64>().is_ok();
    Ok(parse_duration(text)? / if is_bare { 1000 } else { 1 })
}
