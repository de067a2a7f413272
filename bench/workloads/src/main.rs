//! Runs one workload under whichever allocator is injected, and prints its report as JSON.

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};
use std::process::ExitCode;
use tinymemmgr_workloads::heap::{Aligned, Calloc, Malloc};
use tinymemmgr_workloads::memory::IdleActivity;
use tinymemmgr_workloads::metadata::MetadataAllocator;
use tinymemmgr_workloads::patterns::Pattern;
use tinymemmgr_workloads::{Input, Report, calls, large, latency, memory, os, threads};

#[global_allocator]
static ALLOCATOR: MetadataAllocator = MetadataAllocator;

type Workload = fn(Input) -> Report;

/// Every workload but the six patterns.
const WORKLOADS: &[(&str, Workload)] = &[
    ("floor", calls::run_empty_calls),
    ("realloc", calls::run_realloc),
    ("growing", calls::run_growing),
    ("teardown", calls::run_teardown),
    ("refused", calls::run_failing_malloc),
    ("bursts", |input| calls::run_bursts(input, 66)),
    ("slow-bursts", |input| calls::run_bursts(input, 300)),
    ("bulk", calls::run_bulk),
    ("grid", calls::run_grid),
    ("large-temporaries", large::run_temporaries),
    ("large-realloc", large::run_realloc),
    ("large-growing", large::run_growing),
    ("short-threads", threads::run_short_threads),
    ("come-and-go", |input| threads::run_block_exchange(input, 20, 4, 40_000, 20_000)),
    ("trading", |input| threads::run_block_exchange(input, 1, 2, 1_500_000, 2000)),
    ("producers", threads::run_producers),
    ("64-threads", threads::run_oversubscribed),
    ("neighbours", threads::run_false_sharing),
    ("200-threads", |input| threads::run_thread_creation(input, 200)),
    ("20000-threads", |input| threads::run_thread_creation(input, 20_000)),
    ("dense", memory::run_dense),
    ("levels", |input| memory::run_levels(input, IdleActivity::LightPlay)),
    ("levels-sleep", |input| memory::run_levels(input, IdleActivity::Sleep)),
    ("parked-once", |input| memory::run_parked(input, 1)),
    ("parked", |input| memory::run_parked(input, 4)),
    ("soak", memory::run_soak),
    ("sleeper", memory::run_sleeper),
    ("few-blocks", memory::run_few_blocks),
    ("idle-threads", memory::run_idle_threads),
    ("slow-load", memory::run_slow_load),
    ("audio", latency::run_audio),
    ("after-unload", latency::run_after_unload),
    ("loader", latency::run_loader),
    ("after-textures", latency::run_after_textures),
    ("pauses", latency::run_pauses),
    ("busy", threads::run_until_end_of_input),
];

#[derive(Parser)]
#[command(about = "Runs one workload under the injected allocator and prints its metrics as JSON")]
#[command(args_override_self = true)]
struct Arguments {
    #[arg(value_parser = PossibleValuesParser::new(list_workload_names()))]
    name: String,
    #[command(flatten)]
    input: Input,
    /// The function that one of the six patterns allocates with [default: malloc]
    #[arg(long, value_enum)]
    calls: Option<Calls>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Calls {
    Malloc,
    Calloc,
    /// posix_memalign
    Aligned,
}

fn list_workload_names() -> impl Iterator<Item = PossibleValue> {
    let patterns = Pattern::value_variants().iter().filter_map(Pattern::to_possible_value);
    patterns.chain(WORKLOADS.iter().map(|&(name, _)| name.into()))
}

fn main() -> ExitCode {
    let Arguments { name, input, calls } = Arguments::parse();
    let other = WORKLOADS.iter().find(|&&(other, _)| other == name);
    let report = match (Pattern::from_str(&name, false), calls, other) {
        (Ok(pattern), None | Some(Calls::Malloc), _) => pattern.run::<Malloc>(input),
        (Ok(pattern), Some(Calls::Calloc), _) => pattern.run::<Calloc>(input),
        (Ok(pattern), Some(Calls::Aligned), _) => pattern.run::<Aligned>(input),
        (Err(_), None, Some((_, workload))) => workload(input),
        _ => {
            eprintln!("error: --calls applies only to the six patterns");
            return ExitCode::FAILURE;
        }
    };
    let report = Report { served_by: os::get_serving_library(), ..report };
    println!("{}", serde_json::to_string(&report).expect("a report has only string keys"));
    ExitCode::SUCCESS
}
