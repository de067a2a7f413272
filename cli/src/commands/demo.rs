//! `tinymemmgr demo`, which runs `compare` on the built-in game.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::Args;

use super::compare::{Compare, Options, ProgramOptions};
use crate::compare::{FramePattern, MetricPattern};
use crate::measure;

/// With the untimed run that makes nine runs, of about two seconds each.
pub const DEFAULT_RUNS: &str = "4";

/// The metrics that the terminal shows only with `--verbose`.
const SECONDARY_METRICS: &[&str] = &[
    "wall_seconds",
    "final_bytes",
    "system_seconds",
    "page_faults",
    "frame_median_seconds",
    "frame_p99_seconds",
    "hitches",
];

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    options: Options,
}

impl Demo {
    pub fn execute(self) -> Result<()> {
        eprintln!(
            "A built-in game loads, plays and unloads three levels, then sits in its menu.\n"
        );
        // Frame times are wall times, which mean nothing when two runs share a core.
        let frames = Some(FramePattern::parse(r"^frame (?<us>\d+)$")?);
        let program = ProgramOptions {
            metric: vec![MetricPattern::parse(r"^menu (\d+)$")?],
            frames: (!self.options.pairs).then_some(frames),
            command_line: vec![std::env::current_exe()?.into(), "demo-workload".into()],
            ..ProgramOptions::default()
        };
        let compare = Compare { options: self.options, program };
        let mut benchmark = compare.create_benchmark()?;
        benchmark.metrics[0].memory_label = Some(("menu_bytes", "Memory in the menu"));
        compare.run(benchmark, SECONDARY_METRICS)
    }
}

/// Plays the game, and prints each frame's microseconds and the bytes in use in the menu. This
/// command allocates through `malloc`, so the pool is injected into it as into any program.
pub fn run_workload() -> Result<()> {
    let session = tinymemmgr_demo::play();
    let mut out = stdout().lock();
    writeln!(out, "menu {}", measure::get_own_bytes().unwrap_or(0))?;
    session.frame_times.iter().try_for_each(|time| writeln!(out, "frame {}", time.as_micros()))?;
    Ok(())
}
