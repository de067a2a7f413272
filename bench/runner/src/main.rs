//! The benchmark's runner. `scripts/bench.sh` builds and starts it.
//!
//! A module uses only those in the groups before it.

mod busy;
mod dependencies;
mod sampler;

mod machine;
mod workload;

mod games;

mod benchmarks;

mod options;

mod allocators;

mod launch;
mod results;

mod injection;
mod summary;

mod perf;
mod run;
mod text;

mod markdown;

mod headline;

mod publish;

use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use tinymemmgr_workloads::metadata::MetadataAllocator;

use allocators::{AllocatorConfig, ITSELF, OURS, PEERS, SYSTEM};
use benchmarks::{Benchmark, GROUPS, QUICK, QUICK_BENCHMARKS};
use busy::BusyProcess;
use dependencies::{Dependencies, Unavailable, get_project_path};
use launch::Launcher;
use options::Options;
use results::{BenchmarkResult, Results, write_file};

/// A child's `ru_maxrss` includes our RSS at the `fork`, so large buffers are unmapped when freed.
#[global_allocator]
static ALLOCATOR: MetadataAllocator = MetadataAllocator;

fn main() -> ExitCode {
    run(Options::parse())
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(options: Options) -> Result<()> {
    if options.list {
        for (group, benchmark) in benchmarks::list_all() {
            println!("{:<9} {:<25} {}", group.name, benchmark.name, benchmark.description);
        }
        println!("{QUICK:<9} {}", QUICK_BENCHMARKS.join(","));
        return Ok(());
    }
    validate_names(&options)?;
    let mut results = Results::default();
    for path in &options.from {
        Results::load(path)?.0.into_iter().for_each(|result| results.insert(result));
    }
    if options.from.is_empty() {
        options.expand_runs().iter().try_for_each(|run| measure_all(run, &mut results))?;
        text::print_means(&results);
    } else if !options.publish && options.markdown.is_none() {
        print!("{}", markdown::format_report(&results));
    }
    if let Some(path) = &options.markdown {
        write_file(path, &markdown::format_report(&results))?;
    }
    if options.publish {
        publish::publish(&results)?;
    }
    let failure_count: usize = results.0.iter().map(|result| result.failures.len()).sum();
    ensure!(failure_count == 0, "the results list {failure_count} failed runs");
    Ok(())
}

/// Prints and saves each benchmark's result as soon as it is complete.
fn measure_all(options: &Options, results: &mut Results) -> Result<()> {
    let output_directory = get_project_path("target/bench");
    fs::create_dir_all(&output_directory)?;
    let default_name = if options.publish { "published.json" } else { "results.json" };
    let json_path = options.json.clone().unwrap_or_else(|| output_directory.join(default_name));
    let (machine, start) = (machine::describe_machine(), Instant::now());
    let mut dependencies = Dependencies::default();
    let builds = allocators::get_builds(options, &mut dependencies)?;
    println!("{machine}");
    for (_, benchmark) in
        benchmarks::list_all().filter(|(group, it)| options.is_selected(group, it))
    {
        let mut result = match measure_benchmark(benchmark, &builds, options, &mut dependencies) {
            Ok(Some(result)) => result,
            Ok(None) => continue,
            Err(error) => {
                let Unavailable(reason) = error.downcast()?;
                BenchmarkResult { skip_reason: Some(reason), ..Default::default() }
            }
        };
        result.benchmark = benchmark.name.to_owned();
        (result.mode, result.machine) = (options.format_mode(), machine.clone());
        text::print_result(benchmark, &result);
        results.insert(result);
        results.save(&json_path)?;
    }
    let output_path = if options.split { output_directory.join("perf") } else { json_path };
    println!("That took {} s. See {}", start.elapsed().as_secs(), output_path.display());
    Ok(())
}

/// Returns `None` if there is nothing to compare.
fn measure_benchmark(
    benchmark: &'static Benchmark,
    builds: &[AllocatorConfig],
    options: &Options,
    dependencies: &mut Dependencies,
) -> Result<Option<BenchmarkResult>> {
    let launcher = Launcher::new(benchmark, options, dependencies)?;
    let mut allocators = allocators::select_allocators(benchmark, builds, options, dependencies)?;
    let _busy_processes = (0..if options.busy { 2 } else { 0 })
        .map(|_| BusyProcess::spawn(&dependencies.get_path("workload")?))
        .collect::<Result<Vec<_>>>()?;
    if options.split {
        allocators.retain(|allocator| allocator.name != ITSELF);
        perf::print_cpu_breakdown(&launcher, &allocators, &dependencies.get_path("perf")?)?;
        return Ok(None);
    }
    let (schedule, round_count) =
        (options.get_schedule(benchmark), options.get_round_count(benchmark));
    (allocators.len() > 1)
        .then(|| run::measure(&launcher, &allocators, schedule, round_count))
        .transpose()
}

fn validate_names(options: &Options) -> Result<()> {
    for name in &options.rows {
        let is_group = name == QUICK || GROUPS.iter().any(|group| group.name == name);
        let is_known = is_group || benchmarks::find(name).is_some();
        ensure!(is_known, "no row or group is called {name}; see --list");
    }
    let known_names = [&[OURS, SYSTEM], &PEERS[..]].concat();
    for name in &options.allocators {
        let is_known = known_names.contains(&&name[..]);
        ensure!(is_known, "unknown allocator {name}; expected one of {}", known_names.join(", "));
    }
    Ok(())
}
