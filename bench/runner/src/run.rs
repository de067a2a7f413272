//! Measures one benchmark: our library against each rival, on the benchmark's schedule.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tinymemmgr_cli::compare::interleave::run_interleaved;
use tinymemmgr_cli::compare::pairs::{run_in_pairs, run_one_per_core, run_staggered};
use tinymemmgr_workloads::Report;
use tinymemmgr_workloads::report::to_mib;

use crate::allocators::{AllocatorConfig, ITSELF};
use crate::benchmarks::Schedule;
use crate::injection;
use crate::launch::{CompletedRun, Launcher};
use crate::results::{BenchmarkResult, Comparison};
use crate::workload::Workload;

/// A report, or a message that names the allocator that failed.
type RunResult = Result<Report, String>;

/// The first of `allocators` is ours. A rival that fails gets no comparison.
pub fn measure(
    launcher: &Launcher,
    allocators: &[AllocatorConfig],
    schedule: Schedule,
    round_count: usize,
) -> Result<BenchmarkResult> {
    let verifications = run_one_per_core(allocators, |it| match &it.name[..] {
        ITSELF => Ok(()),
        _ => injection::verify_injection(launcher, it).map_err(|error| format_failure(it, &error)),
    });
    let rounds_by_rival = run_rounds(launcher, allocators, schedule, round_count)?;
    // A pair runs at half speed, which changes the peak of a run that is about as short as the
    // allocators' purge delays. Such a run's other metrics come from unpaired rounds.
    let needs_full_speed = schedule == Schedule::Paired
        && launcher.benchmark.metrics.contains(&"peak_mib")
        && !launcher.is_long_game;
    let unpaired_count = if needs_full_speed { round_count.div_ceil(3) } else { 0 };
    let unpaired_by_rival = run_rounds(launcher, allocators, Schedule::OnePerCore, unpaired_count)?;

    let mut result = BenchmarkResult::default();
    for (rival_index, rival) in allocators[1..].iter().enumerate() {
        let compare = || {
            verifications[0].clone().and(verifications[rival_index + 1].clone())?;
            let mut comparison = build_comparison(rival, &rounds_by_rival[rival_index])?;
            let unpaired = build_comparison(rival, &unpaired_by_rival[rival_index])?.metrics;
            comparison.metrics.extend(unpaired.into_iter().filter(|it| !it.0.starts_with("cpu_")));
            Ok(comparison)
        };
        match compare() {
            Ok(comparison) => result.comparisons.push(comparison),
            Err(failure) if result.failures.contains(&failure) => {}
            Err(failure) => result.failures.push(failure),
        }
    }
    let our_run = rounds_by_rival.first().map(|rounds| &rounds[0][0]);
    let first_runs = our_run.into_iter().chain(rounds_by_rival.iter().map(|rounds| &rounds[0][1]));
    result.timelines = (allocators.iter().zip(first_runs))
        .filter(|(allocator, _)| allocator.name != ITSELF)
        .filter_map(|(allocator, run)| Some((allocator.name.clone(), run.clone().ok()?.timeline)))
        .collect();
    Ok(result)
}

/// Returns, for each rival and round, our run and the rival's.
fn run_rounds(
    launcher: &Launcher,
    allocators: &[AllocatorConfig],
    schedule: Schedule,
    round_count: usize,
) -> Result<Vec<Vec<[RunResult; 2]>>> {
    let run =
        |it: &&AllocatorConfig| run_once(launcher, it).map_err(|error| format_failure(it, &error));
    let allocators = Vec::from_iter(allocators);
    let runs_by_allocator = match schedule {
        Schedule::Paired => {
            let pairs: Vec<_> = (allocators[1..].iter())
                .flat_map(|&rival| vec![[allocators[0], rival]; round_count])
                .collect();
            return Ok(run_in_pairs(&pairs, run).chunks(round_count).map(<[_]>::to_vec).collect());
        }
        Schedule::Sequential => {
            run_interleaved(launcher.benchmark.name, &allocators, round_count, |it| Ok(run(it)))?
        }
        Schedule::OnePerCore => {
            let runs = run_one_per_core(&allocators.repeat(round_count), run);
            group_by_allocator(&runs, allocators.len())
        }
        Schedule::Staggered(interval_ms) => {
            let run_round = |_| run_staggered(&allocators, Duration::from_millis(interval_ms), run);
            let runs: Vec<_> = (0..round_count).flat_map(run_round).collect();
            group_by_allocator(&runs, allocators.len())
        }
    };
    let pair_with_ours = |theirs: &Vec<RunResult>| {
        runs_by_allocator[0].iter().cloned().zip(theirs.clone()).map(Into::into).collect()
    };
    Ok(runs_by_allocator[1..].iter().map(pair_with_ours).collect())
}

/// Transposes `runs`, which are whole rounds of `allocator_count` runs each.
fn group_by_allocator(runs: &[RunResult], allocator_count: usize) -> Vec<Vec<RunResult>> {
    let collect_runs = |index| runs.iter().skip(index).step_by(allocator_count).cloned().collect();
    (0..allocator_count).map(collect_runs).collect()
}

fn build_comparison(
    rival: &AllocatorConfig,
    rounds: &[[RunResult; 2]],
) -> Result<Comparison, String> {
    let mut comparison =
        Comparison { rival: rival.name.clone(), role: rival.role, metrics: [].into() };
    for [ours, theirs] in rounds {
        let (ours, theirs) = (ours.as_ref()?, theirs.as_ref()?);
        if ours.checksum != theirs.checksum {
            let (our_checksum, their_checksum) = (ours.checksum, theirs.checksum);
            let name = &rival.name;
            return Err(format!("our checksum is {our_checksum}, and {name}'s {their_checksum}"));
        }
        for (name, &value) in &ours.metrics {
            let values = theirs.metrics.get(name).map(|&their_value| [value, their_value]);
            comparison.metrics.entry(name.clone()).or_default().extend(values);
        }
    }
    Ok(comparison)
}

fn format_failure(allocator: &AllocatorConfig, error: &anyhow::Error) -> String {
    format!("{} failed: {error:#}", allocator.name)
}

/// Returns the program's own report, with the metrics of its whole process added.
fn run_once(launcher: &Launcher, allocator: &AllocatorConfig) -> Result<Report> {
    let CompletedRun { measurement, memory, library, .. } = launcher.run(allocator)?;
    let mut report = match launcher.workload {
        Workload::Program(program) => parse_output(&measurement.stdout, program.result_marker)?,
        _ => serde_json::from_str(&measurement.stdout).context("its output is not a report")?,
    };
    injection::check_served_by(&report.served_by, launcher.workload, library.as_deref())?;
    let process_metrics = [
        ("cpu_s", measurement.cpu.as_secs_f64()),
        ("faults", measurement.faults as f64),
        ("peak_mib", to_mib(memory.peak_bytes.max(measurement.peak_bytes as usize))),
    ];
    let menu_metric = memory.requested_bytes.map(|bytes| ("menu_mib", to_mib(bytes)));
    for (name, value) in process_metrics.into_iter().chain(menu_metric) {
        report.metrics.entry(name.to_owned()).or_insert(value);
    }
    Ok(report)
}

/// Parses the lines that contain `marker` as a report. If they are not one, their hash is the checksum.
fn parse_output(output: &str, marker: &str) -> Result<Report> {
    let lines: Vec<_> = output.lines().filter(|line| line.contains(marker)).collect();
    ensure!(marker.is_empty() || !lines.is_empty(), "no line of its output contains \"{marker}\"");
    let mut hasher = DefaultHasher::new();
    lines.hash(&mut hasher);
    let report = serde_json::from_str::<Report>(&lines.concat()).ok();
    Ok(report
        .filter(|it| !it.metrics.is_empty())
        .unwrap_or(Report::new(hasher.finish() as usize, &[])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_marked_lines_make_a_result() {
        let get_checksum = |output, marker| parse_output(output, marker).unwrap().checksum;
        assert_eq!(
            get_checksum("port 1\nscore 7", "score"),
            get_checksum("port 2\nscore 7", "score")
        );
        assert_ne!(get_checksum("score 7", "score"), get_checksum("score 8", "score"));
        assert_ne!(get_checksum("[]", ""), get_checksum("{}", ""));
        assert_eq!(
            get_checksum("banner\n{\"checksum\": 5, \"figures\": {\"ns\": 1}}", "checksum"),
            5
        );
        assert!(parse_output("crashed", "score").is_err());
    }
}
